"""The cost of encoding an image and of decoding the video."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastvideo_cli.engine.decode import first_split
from fastvideo_cli.models.family import Family
from fastvideo_cli.planning.profile import Profile
from fastvideo_cli.planning.shapes import META
from fastvideo_cli.planning.tracer import Cost, Tracer

TRACED_CHUNKS = 3  # a causal VAE's caches are full by then


class Stage(NamedTuple):
    seconds: float = 0
    peak: int = 0


@contextmanager
def _repeating(module: Any, tracer: Tracer) -> Iterator[None]:
    """A VAE works through a video in equal chunks. Trace the first few, and charge the others alike."""
    inner, seen, last = module.forward, Counter[torch.Size](), dict[torch.Size, tuple[Cost, torch.Size, Any]]()

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        seen[x.shape] += 1
        if seen[x.shape] > TRACED_CHUNKS:
            cost, shape, rest = last[x.shape]
            tracer.cost.add(cost)
            return (x.new_empty(shape), *rest) if rest else x.new_empty(shape)
        start, output = Cost(tracer.cost), inner(x, *args, **kwargs)
        first, *rest = output if isinstance(output, tuple) else (output,)
        last[x.shape] = tracer.cost.since(start), first.shape, [None] * len(rest)
        return output

    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def trace_encoding(vae: Any, shape: torch.Size, profile: Profile) -> Stage:
    tracer = Tracer(profile, 1)
    with tracer.running(), _repeating(vae.encoder, tracer):
        type(vae).encode(vae, torch.empty(shape, dtype=vae.dtype, device=META))
    return Stage(tracer.cost.seconds, tracer.peak)


def trace_decoding(vae: Any, latents: Tensor, family: Family, ranks: int, free: int, profile: Profile) -> Stage:
    """One piece is traced. As in a run, pieces shrink until they fit."""
    split = first_split(vae, latents, family, ranks, free)
    while True:
        tracer, regions = Tracer(profile, ranks), split.regions()
        with tracer.running(), _repeating(vae.decoder, tracer):
            split.decode(regions[len(regions) // 2])
        if tracer.peak <= free or free <= 0 or (smaller := split.smaller()) is None:
            return Stage(tracer.cost.seconds * ceil(len(regions) / ranks), tracer.peak)
        split = smaller
