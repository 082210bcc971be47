"""The path of a causal video: each chunk is denoised, decoded and delivered before the next begins."""

from __future__ import annotations

import time
from contextlib import closing
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastvideo_cli.denoise.causal import CausalSampler
from fastvideo_cli.engine.components import new_pipeline
from fastvideo_cli.engine.decode import decode
from fastvideo_cli.engine.record import LatentsHash, Made
from fastvideo_cli.engine.run import Run
from fastvideo_cli.jobs.causal import Chunks
from fastvideo_cli.jobs.kept_keys import kv_cache_bytes
from fastvideo_cli.jobs.parts import prompts_by_part
from fastvideo_cli.models.family import Family
from fastvideo_cli.models.wan_chunks import ChunkStrips
from fastvideo_cli.outputs.latents import SavedLatents, save_latents
from fastvideo_cli.parallel.mesh import Mesh
from fastvideo_cli.settings.schema import Settings

if TYPE_CHECKING:
    from diffusers import AutoencoderKLWan

    from fastvideo_cli.engine.engine import Engine


class ChunkDecoder:
    """One video's. The first chunk decides on the strips, when the KV cache has taken its memory."""

    def __init__(self, vae: AutoencoderKLWan, family: Family, settings: Settings, mesh: Mesh) -> None:
        self.vae = vae
        self.family = family
        self.settings = settings
        self.mesh = mesh
        self.strips: ChunkStrips | None = None

    def __call__(self, latents: Tensor) -> Tensor | None:
        """The chunk's frames, on the replica's first rank."""
        vae_input = self.family.vae_input(self.vae, latents, self.settings, torch.Generator())
        self.strips = self.strips.following(vae_input) if self.strips else self._first_strips(vae_input)
        frames, self.strips.count = decode(self.strips, self.mesh)
        return frames

    def _first_strips(self, vae_input: Tensor) -> ChunkStrips:
        split = self.family.decoder(self.vae, vae_input, self.settings, self.mesh.replica.size, self.mesh.free_memory())
        return ChunkStrips(self.vae, vae_input, len(split.regions()))


def make_in_chunks(engine: Engine, run: Run) -> Made:
    job, stages = run.job, run.stages
    generation = run.generation(job)
    settings, family, mesh = job.settings, engine.family, engine.mesh
    count = Chunks.of(settings, family).count
    start = time.perf_counter()
    with stages("encode"):
        texts = _encode_prompts(engine, settings)
    sampler = CausalSampler(list(engine.experts.values()), texts)
    decoder = ChunkDecoder(engine.components["vae"], family, settings, mesh)
    latents_hash = LatentsHash()
    to_save: list[Tensor] = []
    with closing(sampler(job, generation)) as chunks:
        for chunk in range(count):
            with stages("denoise"):
                latents = next(chunks).video
            with stages("decode"):
                frames = decoder(latents)
            if chunk == 0:
                first_frame_seconds = time.perf_counter() - start
            run.delivery.add(frames)
            latents_hash.add(latents)
            if settings.save_latents:
                to_save.append(latents.cpu())

    if path := settings.save_latents:
        whole = SavedLatents(torch.cat(to_save, dim=2))
        run.delivery.save_side_file(lambda: save_latents(path, [whole], job.key, settings))
    working_seconds = stages.measured["denoise"]["seconds"] + stages.measured["decode"]["seconds"]
    streaming = {
        "frames_per_second": round(settings.num_frames / working_seconds, 2),
        "first_frame_seconds": round(first_frame_seconds, 3),
        "kv_cache_bytes": kv_cache_bytes(family, settings),
    }
    assert decoder.strips
    return Made(generation, str(latents_hash), decoder.strips.count, streaming)


def _encode_prompts(engine: Engine, settings: Settings) -> dict[int, Tensor]:
    """All before the first chunk, so that the stream never waits for the text encoder. They stay on the host."""
    pipe = new_pipeline(engine.components | engine.experts, engine.family)

    def encode_all() -> dict[int, Tensor]:
        return {
            chunk: engine.encode(pipe, settings.model_copy(update={"prompt": prompt}))["prompt_embeds"].cpu()
            for chunk, prompt in prompts_by_part(settings, Chunks.of(settings, engine.family)).items()
        }

    return engine.mesh.replica.run_on_rank0(encode_all)
