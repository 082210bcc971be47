"""Whole runs: every stage in every layout, with the weights that each stage needs on the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import torch

from fastvideo_cli.denoise.offload import choose_offload
from fastvideo_cli.jobs.job import Job
from fastvideo_cli.jobs.memory import Footprint, footprint, host_weight_bytes, replicas_on_node
from fastvideo_cli.jobs.resolve import resolve, resolve_layout
from fastvideo_cli.messages import InputError, flag, notice
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.layout import Layout, count_ranks, layouts, matching
from fastvideo_cli.planning.denoising import Denoising, trace_denoising
from fastvideo_cli.planning.profile import Profile
from fastvideo_cli.planning.shapes import META
from fastvideo_cli.planning.vae import Stage, trace_decoding, trace_encoding
from fastvideo_cli.planning.weightless import blank_job, weightless_components
from fastvideo_cli.settings.overrides import LAYOUT, Overrides, merge
from fastvideo_cli.settings.schema import Settings

RESERVE = 0.05  # of a GPU's memory, for its context, NCCL and the allocator's slack
PROCESS_BYTES = 2 * 10**9  # of host memory, assumed for a rank's Python, torch, CUDA libraries and pinned buffers
VIDEO_COPIES = 3  # on a replica's first rank: the pieces as they arrive, unpickled, and joined


@dataclass(frozen=True)
class Prediction:
    seconds: float
    peak_memory_bytes: int
    fits: bool
    flags: list[str]
    offload: str
    split: dict[str, float]
    denoising: dict[str, float]  # one rank's counts
    host_memory_bytes: int  # of one node


class Planner:
    def __init__(self, family: Family, profile: Profile, overrides: Overrides) -> None:
        self.family, self.profile = family, profile
        self.overrides = (
            {"dtype": "fp32" if profile.cpu else "bf16"} | overrides | {"device": "cpu" if profile.cpu else "cuda"}
        )
        self.settings = resolve(
            resolve_layout(self.overrides | self.layouts(self.overrides)[-1]._asdict(), family), family
        )
        products = self.settings.linear_precision
        if products != "exact" and not profile.cpu and profile.rates.of(products) <= profile.rates.of("bf16"):
            notice(f"{profile.name} has no faster {products} rate. A GPU without that product refuses the option.")
        self.components = weightless_components(family, self.settings)
        vae = self.components["vae"]
        # The layouts share these.
        self._encoding = cache(lambda shape: trace_encoding(vae, shape, profile))
        self._decoding = cache(
            lambda shape, ranks, free: trace_decoding(
                vae, torch.empty(shape, dtype=vae.dtype, device=META), family, ranks, free, profile
            )
        )

    def layouts(self, overrides: Overrides) -> list[Layout]:
        ranks, guided = (
            count_ranks(overrides),
            overrides.get("guidance_scale", self.family.defaults["guidance_scale"]) > 1,
        )
        found = matching(
            overrides, layouts(ranks, ranks if self.profile.cpu else min(ranks, self.profile.gpus_per_node), guided)
        )
        return [layout for layout in found if layout.sp_size > 1 or not overrides.get("shard_weights")] or found

    def predict_all(self) -> list[Prediction]:
        """Those that fit first, and the fastest first among them."""
        predictions = [self.predict(self.overrides, layout) for layout in self.layouts(self.overrides)]
        return sorted(predictions, key=lambda one: (not one.fits, one.seconds))

    def predict(self, overrides: Overrides, layout: Layout) -> Prediction:
        family, profile = self.family, self.profile
        job = blank_job(overrides | layout._asdict(), family)
        settings, size = job.settings, footprint(family, job.settings, {})
        memory = int(profile.memory_bytes / settings.num_gpus if profile.cpu else profile.memory_bytes * (1 - RESERVE))
        offload = "none" if profile.cpu else choose_offload(settings, size, memory)
        run = trace_denoising(job, family, self.components, profile)
        resting, working = self._weights(job, run, size, offload)

        image = self._encoding(run.encoded_shape) if run.encoded_shape else Stage()
        decoding = self._decoding(run.vae_shape, settings.num_gpus // settings.dp_size, (memory - resting) >> 20 << 20)
        split = {kind: run.cost[kind] for kind in ("attention", "linear", "exchange", "other")}
        # Prefetching hides a transfer behind the computation, as far as that lasts.
        split["exchange"] += max(0, run.gather_seconds * run.calls - run.cost.seconds)
        split |= {
            "offload": self._offload_seconds(run, size, offload, settings.shard_weights),
            "encoding": self._text_seconds(job, size) + image.seconds,
            "decoding": decoding.seconds,
        }
        encoders = 0 if offload == "none" else size.encoders
        peak = max(resting + encoders, resting + image.peak, working + run.peak, resting + decoding.peak)
        counts: dict[str, float] = {
            name: round(run.cost[name]) for name in ("flops", "bytes", "collectives", "bytes_received")
        }
        counts |= {
            "seconds": run.cost.seconds,
            "activation_bytes": run.peak,
            "weight_bytes": sum(run.blocks) + run.other_weights,
        }
        host = self._host_bytes(settings, run, size, offload, peak)
        return Prediction(sum(split.values()), peak, peak <= memory, layout.flags(), offload, split, counts, host)

    def _weights(self, job: Job, run: Denoising, size: Footprint, offload: str) -> tuple[int, int]:
        """Bytes on the device outside denoising, and during it."""
        expert, experts = sum(run.blocks) + run.other_weights, len(size.experts)
        in_use = run.other_weights + 2 * max(run.blocks)  # one block computing, and one arriving
        resting = size.vae + size.encoders * (offload == "none")
        if job.settings.shard_weights:
            resting += experts * expert // job.settings.sp_size
            return resting, resting + in_use
        if offload == "none":
            return resting + experts * expert, resting + experts * expert
        return resting, resting + (expert if offload == "model" else in_use)

    def _offload_seconds(self, run: Denoising, size: Footprint, offload: str, sharded: bool) -> float:
        """Weights only go to the device, through pinned memory, at the speed of the slower of the two copies."""
        if offload == "none":
            return 0
        profile = self.profile
        speed = min(profile.host_bandwidth * profile.efficiencies.link, profile.host_copy_bandwidth)
        encoders = size.encoders / speed
        if sharded:
            return encoders
        blocks = sum(run.blocks) / speed
        others = run.other_weights / speed
        if offload == "model":
            return encoders + len(size.experts) * (blocks + others)
        not_hidden = max(0, run.calls * blocks - run.cost.seconds)
        return encoders + len(size.experts) * others + not_hidden

    def _host_bytes(self, settings: Settings, run: Denoising, size: Footprint, offload: str, peak: int) -> int:
        """On the fullest node."""
        ranks = settings.num_gpus if self.profile.cpu else min(settings.num_gpus, self.profile.gpus_per_node)
        video = settings.num_frames * settings.height * settings.width * 3
        processes = ranks * PROCESS_BYTES + replicas_on_node(settings, ranks) * VIDEO_COPIES * video
        if self.profile.cpu:
            return processes + ranks * peak
        weights = host_weight_bytes(size, settings, offload, ranks, sharers=ranks)
        if offload != "none" and not settings.shard_weights:
            weights += (ranks - 1) * len(size.experts) * run.other_weights  # only the blocks are shared
        return processes + weights

    def _text_seconds(self, job: Job, size: Footprint) -> float:
        """Two operations per weight and token."""
        settings, profile = job.settings, self.profile
        flops = 2 * size.encoders / (4 if settings.dtype == "fp32" else 2) * settings.max_sequence_length
        return (1 + settings.guided) * flops / (profile.rates.of(settings.dtype) * profile.efficiencies.matmul)

    def smallest_change(self) -> tuple[list[str], Prediction] | None:
        """The first that fits, from those that keep the video to those that change it."""
        for change in self._changes():
            overrides = merge(self.overrides, change)
            try:
                chosen = resolve_layout(overrides, self.family)
                prediction = self.predict(overrides, Layout(*(chosen[name] for name in Layout._fields)))
            except InputError:
                continue
            if prediction.fits:
                flags = [
                    [flag(name)] + [str(value)] * (value is not True)
                    for name, value in change.items()
                    if name not in LAYOUT
                ]
                return [word for words in flags for word in words], prediction
        return None

    def _changes(self) -> Iterator[Overrides]:
        ranks, settings = count_ranks(self.overrides), self.settings
        yield from ({"offload": "model"}, {"shard_weights": True}, {"offload": "block"}, {"weight_dtype": "fp8"})
        least = {} if settings.shard_weights else {"offload": "block"}
        for factor in (2, 4, 8):
            yield least | {"num_gpus": ranks * factor, "sp_size": ranks * factor}
        time = self.family.compression[0]
        for factor in (2, 4, 8):
            yield least | {"num_frames": (settings.num_frames - 1) // time // factor * time + 1}
