"""A sampler turns a job into latents. This one is the model's stock pipeline, and `causal.py` has another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from fastvideo_cli.denoise.generation import Generation
from fastvideo_cli.denoise.schedulers import make_scheduler
from fastvideo_cli.denoise.step_loop import StepLoop
from fastvideo_cli.jobs.job import Job

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline


class Latents(NamedTuple):
    video: Tensor  # as the stock pipeline returns it
    audio: Tensor | None = None


Sampler = Callable[[Job, Generation], Iterator[Latents]]


@dataclass
class PipelineSampler:
    """Yields the whole video at once. `pipe` is set up for this video, and must serve no other."""

    pipe: DiffusionPipeline
    embeddings: dict[str, Tensor]

    def __call__(self, job: Job, generation: Generation) -> Iterator[Latents]:
        pipe, family = self.pipe, generation.family
        embeddings = self.embeddings
        if generation.cfg_parallel:
            embeddings = generation.cfg_parallel.own_embeddings(embeddings)
        arguments = {**family.arguments(pipe, job.settings), **embeddings, **job.images}
        pipe.scheduler = make_scheduler(pipe.scheduler, family, job.settings, generation.generator)
        pipe.progress_bar = StepLoop(pipe, lambda: generation)
        try:
            video = pipe(**arguments, generator=generation.generator, output_type="latent", return_dict=False)[0]
        finally:
            del pipe.progress_bar  # a reference cycle, which would keep the scheduler's tensors until a collection
        yield Latents(video)
