"""A loaded model on its ranks, and the path of one video through it."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastvideo_cli.attention.strategy import to_ours
from fastvideo_cli.denoise.generation import Denoiser, check_stale_kv_fits
from fastvideo_cli.denoise.offload import Offload
from fastvideo_cli.engine.components import assemble, encode_images_once, encode_prompts, load_components
from fastvideo_cli.engine.decode import decode, first_split
from fastvideo_cli.engine.prompts import check_prompts
from fastvideo_cli.engine.record import Stages, make_record
from fastvideo_cli.engine.trace import traced
from fastvideo_cli.jobs.backend import backend_for
from fastvideo_cli.jobs.job import Job
from fastvideo_cli.jobs.memory import footprint
from fastvideo_cli.jobs.model import Model
from fastvideo_cli.outputs.files import atomic, save_latents, write_bytes
from fastvideo_cli.outputs.journal import Journal
from fastvideo_cli.outputs.record import Record, record_path, to_json
from fastvideo_cli.outputs.target import claim, workspace
from fastvideo_cli.outputs.video import write_mp4
from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.mesh import Mesh
from fastvideo_cli.settings.schema import Settings


class Engine:
    """Every rank of a replica makes the same calls. Its first rank encodes the prompt and writes the files."""

    def __init__(self, model: Model, mesh: Mesh) -> None:
        family, settings = model.family, model.settings
        self.family, self.mesh, self.stages = family, mesh, Stages(mesh.device)
        with self.stages("load"):
            weight_specs = model.weight_specs()
            size = footprint(family, settings, model.files)
            self.offload = Offload.announce(settings, size, mesh, self._free_memory())
            self.components = load_components(model.checkpoint, family, settings, weight_specs, mesh, self.offload)
            self.offload.finish_loading()
            self.denoiser = Denoiser(
                [self.components[name] for name in weight_specs], family, settings, mesh, self.offload
            )

    @torch.no_grad()
    def make(self, job: Job) -> tuple[Path, Record | None]:
        """The video's path, and its record unless it was there already."""
        ranks = self.mesh.replica
        backend = backend_for(job, self.family, self.mesh.device)
        check_stale_kv_fits(job, self.family, self._free_memory(self.offload.reserved))
        with ExitStack() as held:
            video, finished = ranks.run_on_rank0(lambda: held.enter_context(claim(job.settings, job.key)))
            if finished:
                return video, None
            with traced(job.settings.trace, job.key, ranks):
                frames, tiles = self._frames(job, backend, Journal(workspace(video), job.key))
            record = make_record(job, self.denoiser, self.mesh, self.stages, self.offload.mode, tiles)
            return video, ranks.run_on_rank0(lambda: self._write(video, frames, job.settings, record))

    def _frames(self, job: Job, backend: str, journal: Journal) -> tuple[Tensor | None, int]:
        settings, family, mesh = job.settings, self.family, self.mesh
        pipe = assemble(self.components, family, bool(job.images))
        encode_images_once(pipe, mesh, self.offload)
        with self.stages("encode"):
            embeddings = mesh.replica.run_on_rank0(lambda: self._encode(pipe, settings), mesh.device)
        with self.stages("denoise"):
            latents = self.denoiser.run(
                pipe, job, embeddings, backend, self._free_memory(self.offload.reserved), journal
            )
        mesh.replica.run_on_rank0(lambda: self._save_extras(job, latents))
        with self.stages("decode"):
            latents = family.vae_input(pipe, latents, settings)
            return decode(first_split(pipe.vae, latents, family, mesh.replica.size, self._free_memory()), mesh)

    def _free_memory(self, reserved: int = 0) -> int:
        """The least on any rank, so that all decide alike."""
        return max(0, min(self.mesh.replica.all_gather_object(devices.free_memory(self.mesh.device))) - reserved)

    def _encode(self, pipe: Any, settings: Settings) -> dict[str, Tensor]:
        check_prompts(pipe.tokenizer, settings)
        with self.offload.using(self.components["text_encoder"], self.components.get("text_encoder_2")):
            embeddings = encode_prompts(pipe, self.family, settings, self.offload.encoder_device)
        return {name: tensor.to(self.mesh.device) for name, tensor in embeddings.items()}

    def _save_extras(self, job: Job, latents: Tensor) -> None:
        if path := job.settings.save_latents:
            save_latents(path, latents, job.key)
        if path := job.settings.save_strategy:
            write_bytes(path, to_ours(self.denoiser.path.schedule.as_strategy(), job.key).encode())

    def _write(self, video: Path, frames: Tensor | None, settings: Settings, record: Record) -> Record:
        assert frames is not None
        # The record lands first, so that no video stands without one.
        with atomic(video, workspace(video)) as partial_video, atomic(record_path(video), workspace(video)) as partial:
            with self.stages("write"):
                # CogVideoX's VAE repeats the first frame when it is given an even number of latent ones.
                write_mp4(partial_video, frames[-settings.num_frames :], settings.fps, settings.crf)
            record["stages"]["write"] = self.stages.measured.pop("write")
            record["video_bytes"] = partial_video.stat().st_size
            partial.write_text(to_json(record) + "\n", encoding="utf-8")
        return record
