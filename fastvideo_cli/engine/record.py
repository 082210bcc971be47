"""The record beside each video: what made it, and what that cost."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastvideo_cli.denoise.generation import Denoiser
from fastvideo_cli.jobs.dtypes import auto_dtype, decoder_dtype
from fastvideo_cli.jobs.job import Job
from fastvideo_cli.models.family import Family
from fastvideo_cli.outputs.record import Record, versions
from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.mesh import Mesh
from fastvideo_cli.settings.overrides import LAYOUT
from fastvideo_cli.settings.schema import Settings
from fastvideo_cli.settings.sources import RECORD_VERSION


class Stages:
    """Seconds and peak memory of each stage on this rank."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.measured: dict[str, dict[str, float]] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        devices.take_peak_memory(self.device)
        start = time.perf_counter()
        with torch.profiler.record_function(name):
            yield
        devices.synchronize(self.device)
        seconds = round(time.perf_counter() - start, 3)
        self.measured[name] = {"seconds": seconds, "peak_memory_bytes": devices.take_peak_memory(self.device)}


def approximations(settings: Settings, density: float, skipped: dict[str, list[int]]) -> list[str]:
    """What makes this video differ from the exact one, in words."""
    budget = f" within an error of {settings.max_attention_error:g}" if settings.max_attention_error else ""
    skips = " and ".join(f"{len(steps)} {branch}" for branch, steps in sorted(skipped.items()))
    found = {
        f"sliding tiles{budget}, at density {density:.2f}": density < 1,
        f"{settings.attention_precision} attention": settings.attention_precision != "exact",
        f"the step cache, which skipped {skips} of {settings.num_inference_steps} steps": bool(skipped),
        f"{settings.kv_exchange} keys": settings.kv_exchange != "fresh"
        and settings.warmup < settings.num_inference_steps,
        "fp8 weights": settings.weight_dtype == "fp8",
        f"{settings.linear_precision} matrix products": settings.linear_precision != "exact",
    }
    return [text for text, applies in found.items() if applies]


def narrowed_components(family: Family, settings: Settings) -> list[str]:
    """The parts that ran in fewer bits than `auto` gives them, in words."""
    found = []
    if decoder_dtype(family, settings).itemsize < auto_dtype(family, settings).itemsize:
        found.append(f"{settings.vae_dtype} decoding")
    if settings.dtype == "fp32" and settings.text_encoder_dtype in ("bf16", "fp16"):
        found.append(f"{settings.text_encoder_dtype} text encoding")
    return found


def make_record(job: Job, denoiser: Denoiser, mesh: Mesh, stages: Stages, offload: str, tiles: int) -> Record:
    ranks = mesh.replica.all_gather_object((stages.measured, denoiser.cache.skipped))
    measured, stages.measured = stages.measured, {}
    for name, stage in measured.items():
        stage["peak_memory_bytes"] = max(theirs.get(name, stage)["peak_memory_bytes"] for theirs, _ in ranks)
    skipped = {branch: steps for _, theirs in ranks for branch, steps in theirs.items()}
    density = denoiser.path.schedule.density()
    return {
        "format_version": RECORD_VERSION,
        "settings": job.settings.model_dump(mode="json"),
        "attention": {"backend": denoiser.path.backend, "density": density},
        "approximations": approximations(job.settings, density, skipped)
        + narrowed_components(denoiser.family, job.settings),
        "skipped_steps": skipped,
        "resumed_steps": denoiser.replay.replayed,
        "decoding": {"tiles": tiles},
        "fingerprints": job.fingerprints,
        "key": job.key,
        "versions": versions(),
        "device": devices.device_name(mesh.device),
        "layout": job.settings.model_dump(include=set(LAYOUT)) | {"offload": offload},
        "stages": measured,
    }
