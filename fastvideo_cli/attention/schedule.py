"""Which windows each step and layer of one video uses."""

from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from math import ceil, prod
from statistics import fmean

from fastvideo_cli.attention.strategy import DENSE, Strategy, Windows
from fastvideo_cli.parallel.heads import Work
from fastvideo_cli.settings.schema import Acceleration
from tile_attn.geometry import Tiling, Triple

INTERVAL = 3  # steps between the choices of `--window auto`
TOKENS_PER_SCALE = 384  # of dense 8-bit attention; as many as a default tile holds


def count_dense_steps(dense_steps: int | str | None, steps: int) -> int:
    """A share is rounded to the nearest step."""
    if isinstance(dense_steps, str):
        return int(Fraction(dense_steps.removesuffix("%")) * steps / 100 + Fraction(1, 2))
    return dense_steps or 0


@dataclass
class Schedule:
    settings: Acceleration
    strategy: Strategy | None
    tiling: Tiling
    steps: int
    layers: int
    heads: int
    # These grow during the run.
    chosen: dict[tuple[int, int], Windows] = field(default_factory=dict)  # by the step that measured them, and layer
    expert_starts: set[int] = field(default_factory=set)

    def renews(self, step: int) -> bool:
        """Whether `--window auto` takes new windows at this step."""
        since = step - count_dense_steps(self.settings.dense_steps, self.steps)
        if not self.settings.max_attention_error or since < 0 or step >= self.steps:
            return False
        return since % INTERVAL == 0 or step in self.expert_starts

    def windows(self, step: int, layer: int) -> Windows:
        if self.settings.attention == "dense" or step < count_dense_steps(self.settings.dense_steps, self.steps):
            return (DENSE,) * self.heads
        if self.strategy:
            return self.strategy.windows(step, self.steps, layer)
        if isinstance(self.settings.window, tuple):
            return (self.settings.window,) * self.heads
        newest = step if self.renews(step) else step - 1  # what any other step measures is for the next
        latest = (self.chosen.get((earlier, layer)) for earlier in range(newest, -1, -1))
        return next(filter(None, latest), (DENSE,) * self.heads)

    def work(self, step: int, layer: int) -> Work:
        """Each head's query-key pairs."""
        return _pairs(self.tiling, self.windows(step, layer))

    def total_work(self, layer: int) -> Work:
        """Each head's query-key pairs over all steps."""
        by_step = (self.work(step, layer) for step in range(self.steps))
        return tuple(map(sum, zip(*by_step)))

    def as_strategy(self) -> Strategy:
        clip, layers = self.tiling.clip, range(self.layers)
        rows = tuple(
            tuple(tuple(map(clip, self.windows(step, layer))) for layer in layers) for step in range(self.steps)
        )
        return Strategy(rows, self.tiling.tiles, self.tiling)

    def density(self) -> float:
        """The share of dense attention's query-key pairs, over the whole run."""
        rows = (self.windows(step, layer) for step in range(self.steps) for layer in range(self.layers))
        return fmean(self.tiling.density(window) for row in rows for window in row)


@lru_cache(maxsize=4096)
def _pairs(tiling: Tiling, windows: Windows) -> Work:
    return tuple(map(tiling.pairs, windows))


def tiling_for(settings: Acceleration, grid: Triple) -> Tiling:
    if settings.tile:
        return Tiling(grid, settings.tile)
    # Dense attention has no use for positions, so its tiles are runs of tokens in raster order.
    tokens = prod(grid)
    if settings.attention_precision != "exact":  # each tile has a scale, which must not depend on the ring
        return Tiling((1, 1, tokens), (1, 1, TOKENS_PER_SCALE))
    return Tiling((1, 1, tokens), (1, 1, ceil(tokens / settings.ring_degree)))
