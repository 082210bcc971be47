"""Time a denoising step at a model's real width, on random weights, beside stock diffusers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.attention.position import Clock
from fastvideo_cli.attention.strategy import Strategy
from fastvideo_cli.bench.meter import Meter, StepTime, in_span
from fastvideo_cli.denoise.generation import Denoiser
from fastvideo_cli.denoise.hooks import Call, Proceed, around
from fastvideo_cli.denoise.offload import Offload
from fastvideo_cli.jobs.backend import backend_for
from fastvideo_cli.jobs.job import Job
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.mesh import Mesh
from fastvideo_cli.planning.weightless import (
    blank_embeddings,
    made_up_weights,
    weightless_components,
    weightless_pipeline,
)
from fastvideo_cli.weights.build import WeightSpec, build_transformer, empty_model, fill


def typical_steps(job: Job, layers: int, repeats: int) -> Job:
    """`repeats` steps to time and one to profile, all like a run's last: sparse, and past the warm-up."""
    changes = {"num_inference_steps": repeats + 1, "dense_steps": 0, "warmup_steps": 1, "timesteps": None}
    strategy = job.strategy and Strategy((job.strategy.rows[-1][:layers],), job.strategy.tiles)
    return replace(job, settings=job.settings.model_copy(update=changes), strategy=strategy)


def _random(like: Tensor, device: torch.device) -> Tensor:
    values = torch.randn(like.shape, device=device)
    return values * like[0].numel() ** -0.5 if like.ndim > 1 else 1 + 0.1 * values


@torch.no_grad()
def time_stock(family: Family, job: Job, device: torch.device) -> StepTime:
    settings, transformer = job.settings, empty_model(family.config)
    weights = made_up_weights(family, lambda like: _random(like, device))
    fill(
        transformer,
        list(transformer.state_dict()),
        WeightSpec(family.config, weights),
        devices.DTYPES[settings.dtype],
        device,
    )
    pipe = weightless_pipeline(weightless_components(family, settings), transformer.to(device), family, job, device)
    meter, clock = Meter(device, settings.num_inference_steps), Clock(pipe)
    clock.on_step.append(meter.end_step)

    def follow(proceed: Proceed, call: Call) -> Any:
        if clock.tick(transformer):
            meter.begin()
        return proceed(call)

    around(transformer, follow)
    arguments = family.arguments(pipe, settings) | blank_embeddings(family, settings, device) | job.images
    pipe(**arguments, output_type="latent")
    return meter.result()


def random_model(family: Family, job: Job, mesh: Mesh) -> tuple[AttentionPath, Callable[[], Tensor]]:
    """Our denoiser on random weights: its attention path, and a function that runs the job."""
    settings, device = job.settings, mesh.device
    torch.manual_seed(0)
    weights = made_up_weights(family, lambda like: _random(like, device))
    transformer = build_transformer(WeightSpec(family.config, weights), family, settings, mesh, device)
    denoiser = Denoiser([transformer], family, settings, mesh, Offload("none", settings, device))
    pipe = weightless_pipeline(weightless_components(family, settings), transformer, family, job, device)
    backend, embeddings = backend_for(job, family, device), blank_embeddings(family, settings, device)
    return denoiser.path, partial(denoiser.run, pipe, job, embeddings, backend, devices.free_memory(device))


@torch.no_grad()
def time_ours(family: Family, job: Job, mesh: Mesh) -> dict[str, Any]:
    path, run = random_model(family, job, mesh)
    meter = Meter(mesh.device, job.settings.num_inference_steps)
    path.attend = in_span("attention", path.attend)
    path.clock.on_step.append(meter.end_step)
    mesh.replica.all_gather_object(None)
    with meter.exchanges():
        meter.begin()
        run()
    return meter.result()._asdict() | {
        "bytes_received": max(mesh.replica.all_gather_object(meter.received)),
        "backend": path.backend,
        "density": path.schedule.density(),
    }
