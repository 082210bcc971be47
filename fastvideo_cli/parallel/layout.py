"""How many ranks there are, and how they divide the work."""

import os
from itertools import product
from typing import NamedTuple

from fastvideo_cli.messages import InputError, flag
from fastvideo_cli.parallel.mesh import launched_ranks
from fastvideo_cli.settings.overrides import LAYOUT, Overrides

EVEN_ENOUGH = 1.1  # the busiest Ulysses rank's heads, over the mean


class Layout(NamedTuple):
    num_gpus: int
    sp_size: int
    ring_degree: int
    cfg_parallel: bool
    dp_size: int

    @property
    def ulysses(self) -> int:
        return self.sp_size // self.ring_degree

    def flags(self) -> list[str]:
        flags = ["--num-gpus", str(self.num_gpus), "--sp-size", str(self.sp_size)]
        flags += ["--ring-degree", str(self.ring_degree)] if self.sp_size > 1 else []
        return flags + ["--cfg-parallel"] * self.cfg_parallel + ["--dp-size", str(self.dp_size)] * (self.dp_size > 1)


def local_ranks(ranks: int) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) if launched_ranks() else ranks


def count_ranks(overrides: Overrides) -> int:
    launched = launched_ranks()
    implied = (overrides.get("sp_size") or overrides.get("ring_degree", 1)) * (
        2 if overrides.get("cfg_parallel") else 1
    )
    ranks = overrides.get("num_gpus") or launched or implied * overrides.get("dp_size", 1)
    if launched and ranks != launched:
        raise InputError(
            f"--num-gpus is {ranks}, but torchrun started {launched} rank(s). Make them equal, or drop --num-gpus."
        )
    return ranks


def layouts(ranks: int, per_node: int, guided: bool) -> list[Layout]:
    """Every way to use `ranks`. Ulysses needs a fast link between all of its ranks, so it stays within a node."""
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    return [
        Layout(ranks, ulysses * ring, ring, halves == 2, ranks // (halves * ulysses * ring))
        for halves, ulysses, ring in product((1, 2) if guided else (1,), divisors, divisors)
        if ranks % (halves * ulysses * ring) == 0 and per_node % ulysses == 0
    ]


def matching(overrides: Overrides, candidates: list[Layout]) -> list[Layout]:
    wanted = {"dp_size": 1} | overrides
    if found := [c for c in candidates if all(wanted.get(name, value) == value for name, value in c._asdict().items())]:
        return found
    asked = " ".join(
        flag(name) if overrides[name] is True else f"{flag(name)} {overrides[name]}"
        for name in LAYOUT
        if overrides.get(name)
    )
    valid = "".join(f"\n  {' '.join(layout.flags())}" for layout in sorted(candidates, key=lambda c: c.dp_size))
    raise InputError(f"{asked} is no layout for {candidates[0].num_gpus} rank(s) here. These are:{valid}")


def choose_layout(overrides: Overrides, heads: int, guided: bool) -> Layout:
    """The layout that the flags name. Given only a number of ranks, the exact layout that should be fastest."""
    ranks = count_ranks(overrides)
    if overrides.get("cfg_parallel") and not guided:
        raise InputError("--cfg-parallel needs a second guidance branch, and --guidance-scale is not above 1.")
    free = not overrides.keys() & {"sp_size", "ring_degree"}
    candidates = matching(
        overrides if free else {"cfg_parallel": False} | overrides, layouts(ranks, local_ranks(ranks), guided)
    )
    if not free or overrides.get("attention_backend") in ("st-attn", "sage"):
        return min(candidates, key=lambda layout: (layout.ring_degree, not layout.cfg_parallel))

    def cost(layout: Layout) -> tuple[bool, bool, int]:
        # Guidance halves exchange one prediction a step. Ulysses moves less than a ring, if the heads divide well.
        uneven = -(-heads // layout.ulysses) * layout.ulysses > EVEN_ENOUGH * heads
        return not layout.cfg_parallel, uneven, layout.ring_degree

    return min(candidates, key=cost)
