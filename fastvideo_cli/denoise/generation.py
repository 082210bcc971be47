"""The accelerated transformers of one model, with every piece applied in the one order that works."""

from typing import Any

import torch
from torch import Tensor

from fastvideo_cli.api.accelerate import follow_calls, new_path, route_attention, shard_tokens
from fastvideo_cli.attention.stale_kv import kept_rows
from fastvideo_cli.denoise.cfg_parallel import CFGParallel
from fastvideo_cli.denoise.compiling import compile_blocks
from fastvideo_cli.denoise.cross_attention_cache import CrossAttentionCache
from fastvideo_cli.denoise.hooks import around
from fastvideo_cli.denoise.offload import Offload
from fastvideo_cli.denoise.schedulers import make_scheduler
from fastvideo_cli.denoise.step_cache import StepCache
from fastvideo_cli.jobs.job import Job
from fastvideo_cli.messages import InputError
from fastvideo_cli.models.family import Family
from fastvideo_cli.outputs.journal import Journal, Replay
from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.mesh import Mesh
from fastvideo_cli.settings.schema import Settings


class Denoiser:
    def __init__(
        self, transformers: list[Any], family: Family, settings: Settings, mesh: Mesh, offload: Offload
    ) -> None:
        path = self.path = new_path(None, family, mesh)
        self.family = family
        self.offload = offload
        self.prompt_keys = CrossAttentionCache(family, path.clock)
        self.cache = StepCache(family, path)
        self.halves = CFGParallel(family, path)
        self.replay = Replay(path)
        for transformer in transformers:  # from the inside out
            route_attention(transformer, family, path)
            shard_tokens(transformer, family, path)
            if settings.compile:
                compile_blocks(transformer, family, path)
            self.prompt_keys.attach(transformer)
            offload.attach(transformer, family)
            self.cache.attach(transformer)
            if settings.cfg_parallel:
                around(transformer, self.halves)
            around(transformer, self.replay)
            follow_calls(transformer, family, path)

    def run(
        self,
        pipe: Any,
        job: Job,
        embeddings: dict[str, Tensor],
        backend: str,
        free_memory: int,
        journal: Journal | None = None,
    ) -> Tensor:
        """The latents, as the stock pipeline returns them."""
        settings = job.settings
        # Noise comes from the CPU, so that a seed means the same on any device.
        generator = torch.Generator("cpu").manual_seed(settings.seed)
        pipe.generator = generator  # LTX-Video's decoding goes on drawing from it
        pipe.scheduler = make_scheduler(pipe.scheduler, self.family, settings, generator)
        self.path.clock.pipe = pipe
        self.path.configure(settings, job.strategy, backend, settings.seed)
        self.prompt_keys.begin_video(settings.max_sequence_length, devices.DTYPES[settings.dtype], free_memory)
        self.replay.begin_video(journal, settings)
        self.cache.skipped = {}
        arguments = self.family.arguments(pipe, settings) | self.halves.begin_video(embeddings) | job.images
        try:
            return pipe(**arguments, generator=generator, output_type="latent", return_dict=False)[0]
        finally:
            self.replay.end_video()
            # Decoding needs the memory.
            self.prompt_keys.kept.clear()
            self.cache.computed.clear()
            self.path.end_video()
            vars(pipe.scheduler).clear()
            self.offload.release()


def stale_kv_bytes(job: Job, family: Family) -> int:
    settings = job.settings
    if settings.kv_exchange == "fresh" or family.linear_attention:
        return 0
    rows = kept_rows(job.schedule(family), settings.ring_degree, settings.sp_size // settings.ring_degree)
    branches = 2 if settings.guided and not settings.cfg_parallel else 1
    return rows * branches * 2 * family.head_dim * devices.DTYPES[settings.dtype].itemsize


def check_stale_kv_fits(job: Job, family: Family, free_memory: int) -> None:
    settings, size = job.settings, stale_kv_bytes(job, family)
    if size > 0.9 * free_memory:
        raise InputError(
            f"--kv-exchange {settings.kv_exchange} would keep {size / 1e9:.1f} GB of keys on a rank, and "
            f"{free_memory / 1e9:.1f} GB are free. Use --kv-exchange fresh, or sliding tiles with --warmup-steps "
            "covering the dense steps."
        )
