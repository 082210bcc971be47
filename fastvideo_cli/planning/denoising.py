"""The cost of denoising in one layout. The real pipeline runs with one block of each kind, for one step of each
kind, and the results are multiplied out."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fastvideo_cli.attention.strategy import Strategy, Windows
from fastvideo_cli.denoise.generation import Denoiser, stale_kv_bytes
from fastvideo_cli.denoise.offload import Offload
from fastvideo_cli.engine.components import Components
from fastvideo_cli.jobs.job import Job
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.mesh import Group, Mesh, build_mesh
from fastvideo_cli.planning.profile import Profile
from fastvideo_cli.planning.shapes import META
from fastvideo_cli.planning.tracer import Cost, Tracer
from fastvideo_cli.planning.weightless import blank_embeddings, made_up_weights, weightless_pipeline
from fastvideo_cli.weights.build import WeightSpec, build_transformer

MOST_ROWS = 8  # of a strategy's distinct rows of windows; more are sampled
Kind = tuple[Windows, bool]  # a layer's windows, and whether its keys are old


@dataclass(frozen=True)
class Denoising:
    cost: Cost
    peak: int  # bytes, weights aside
    blocks: list[int]  # each block's bytes
    other_weights: int
    calls: int  # of the transformer, on one rank
    vae_shape: torch.Size  # of what it decodes
    encoded_shape: torch.Size | None
    gather_seconds: float  # for one call, if the weights are sharded


@contextmanager
def fake_mesh(job: Job) -> Iterator[Mesh]:
    """The first rank of one replica, which holds the largest share of uneven tokens and heads."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if (ranks := job.settings.num_gpus // job.settings.dp_size) == 1:
        yield Mesh(META)
        return
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield build_mesh(META, job.settings.model_copy(update={"dp_size": 1}), Group())
    finally:
        dist.destroy_process_group()


def _size(module: nn.Module) -> int:
    return sum(x.nbytes for x in module.parameters())


def _kinds(job: Job, family: Family) -> list[Counter[Kind]]:
    """For each list of blocks, how many of the run's layers and steps are of each kind."""
    schedule, settings = job.schedule(family), job.settings
    clip_all = cache(lambda windows: tuple(map(schedule.tiling.clip, windows)))
    kinds = {
        (step, layer): (
            clip_all(schedule.windows(step, layer)),
            settings.kv_exchange != "fresh" and step >= settings.warmup,
        )
        for step in range(schedule.steps)
        for layer in range(family.layers)
    }
    if len(set(kinds.values())) > MOST_ROWS:
        sparse = sorted(
            (key for key, kind in kinds.items() if set(kind[0]) != {schedule.tiling.tiles}),
            key=lambda key: sum(map(schedule.tiling.density, kinds[key][0])),
        )
        # Each row is replaced by the middle one of those that are about as dense.
        middles = [kinds[sparse[(2 * n + 1) * len(sparse) // (2 * MOST_ROWS)]][0] for n in range(MOST_ROWS)]
        kinds |= {key: (middles[n * MOST_ROWS // len(sparse)], kinds[key][1]) for n, key in enumerate(sparse)}
    first = family.config["num_layers"]
    counts = [
        Counter(kind for (_, layer), kind in kinds.items() if (layer >= first) == single) for single in (False, True)
    ]
    return counts[: len(family.block_lists)]


def _job_of_kind(job: Job, kind: Kind, layers: int) -> Job:
    """Old keys take three steps, of which the second is typical."""
    windows, old = kind
    changes: dict[str, Any] = {
        "num_inference_steps": 3 if old else 1,
        "timesteps": None,
        "scheduler": None,
        "flow_shift": 1.0,
        "dense_steps": 0,
        "warmup_steps": 1,
    }
    changes |= {"cache_threshold": 0} if old else {"kv_exchange": "fresh"}
    return replace(job, settings=job.settings.model_copy(update=changes), strategy=Strategy(((windows,) * layers,)))


class _ShortModel:
    """The real pipeline and denoiser, with one block of each kind."""

    def __init__(self, job: Job, family: Family, parts: Components, mesh: Mesh, tracer: Tracer) -> None:
        one_each = {"num_layers": 1} | ({"num_single_layers": 1} if len(family.block_lists) > 1 else {})
        short = self.family = type(family)({**family.configs, "transformer": {**family.config, **one_each}})
        settings = job.settings.model_copy(update={"compile": False, "shard_weights": False})
        spec = WeightSpec(short.config, made_up_weights(short, lambda x: x))
        self.job, self.components, self.tracer = job, parts, tracer
        self.transformer = build_transformer(spec, short, settings, mesh, META)
        self.denoiser = Denoiser([self.transformer], short, settings, mesh, Offload("none", settings, META))
        self.denoiser.path.attend = tracer.attend
        self.blocks, self.clock = short.blocks(self.transformer), self.denoiser.path.clock
        self.clock.on_step.append(lambda: self.marks.append(Cost(tracer.cost)))
        for number, block in enumerate(self.blocks):
            block.forward = partial(self._measure, block.forward, number)

    def _measure(self, forward: Any, number: int, *args: Any, **kwargs: Any) -> Any:
        tracer, start = self.tracer, Cost(self.tracer.cost)
        tracer.traffic = tracer.efficiency.compiled_traffic if self.job.settings.compile else 1
        output, tracer.traffic = forward(*args, **kwargs), 1
        if self.clock.step == self.clock.steps // 2:
            self.in_blocks[number].add(tracer.cost.since(start))
            self.calls += number == 0
        return output

    def step(self, kind: Kind) -> tuple[list[Cost], Cost]:
        """A step's cost in each block, and outside them."""
        job, family = _job_of_kind(self.job, kind, len(self.blocks)), self.family
        self.pipe = weightless_pipeline(self.components, self.transformer, family, job, META)
        self.marks: list[Cost] = [Cost(self.tracer.cost)]
        self.in_blocks: list[Cost] = [Cost() for _ in self.blocks]
        self.calls: int = 0
        with self.tracer.running():
            embeddings = blank_embeddings(family, job.settings, META)
            latents = self.denoiser.run(self.pipe, job, embeddings, "counted", int(self.tracer.profile.memory_bytes))
            self.vae_shape = family.vae_input(self.pipe, latents, job.settings).shape
        middle = self.clock.steps // 2
        outside = self.marks[middle + 1].since(self.marks[middle])
        for cost in self.in_blocks:
            outside.add(cost, -1)
        return self.in_blocks, outside

    def prompt_key_bytes(self) -> int:
        """Of one layer."""
        settings, family = self.job.settings, self.family
        kept = self.denoiser.prompt_keys.enabled and bool(family.text_projections(self.blocks[0], torch.empty(0, 0)))
        branches = 2 if settings.guided and not settings.cfg_parallel else 1
        row = family.heads * family.head_dim * self.transformer.dtype.itemsize
        return kept * branches * 2 * settings.max_sequence_length * row


def trace_denoising(job: Job, family: Family, parts: Components, profile: Profile) -> Denoising:
    settings, steps, kinds = job.settings, job.settings.num_inference_steps, _kinds(job, family)
    tracer, total = Tracer(profile, settings.num_gpus), Cost()
    with fake_mesh(job) as mesh:
        model = _ShortModel(job, family, parts, mesh, tracer)
        for kind in kinds[0] + kinds[-1]:
            in_blocks, outside = model.step(kind)
            for cost, counts in zip(in_blocks, kinds):
                total.add(cost, counts[kind])
        total.add(outside, steps)

        block_sizes = list(map(_size, model.blocks))
        sizes = [size for size, counts in zip(block_sizes, kinds) for _ in range(counts.total() // steps)]
        others, calls = _size(model.transformer) - sum(block_sizes), model.calls * steps
        gathers = [size * (1 - 1 / settings.sp_size) for size in (others, *sizes) if settings.shard_weights]
        total.add({"collectives": len(gathers), "bytes_received": sum(gathers)}, calls)
        gather_seconds = sum(tracer.transfer_seconds(size, mesh.sequence.process_group) for size in gathers)
    peak = tracer.peak + (family.layers - 1) * model.prompt_key_bytes() + stale_kv_bytes(job, family)
    encoded = getattr(model.pipe, "encoded_shape", None)
    return Denoising(total, peak, sizes, others, calls, model.vae_shape, encoded, gather_seconds)
