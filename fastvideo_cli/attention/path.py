"""The one attention path: windows, exchange, kernel, exchange back."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastvideo_cli.attention.auto import WindowChooser
from fastvideo_cli.attention.position import Clock
from fastvideo_cli.attention.ring import Keys, KVChunk, ring_attention
from fastvideo_cli.attention.schedule import Schedule, tiling_for
from fastvideo_cli.attention.stale_kv import StaleKV
from fastvideo_cli.attention.strategy import Strategy, of_heads
from fastvideo_cli.attention.tokens import TokenLayout, by_frames, by_tiles
from fastvideo_cli.parallel.exchange import all_sum
from fastvideo_cli.parallel.heads import Heads, Work, assign_by_work
from fastvideo_cli.parallel.linear import start_others
from fastvideo_cli.parallel.mesh import Group, Mesh
from fastvideo_cli.parallel.ulysses import ulysses
from fastvideo_cli.settings.schema import Acceleration
from tile_attn.backends import attend
from tile_attn.geometry import Triple
from tile_attn.plan import Plan

# Groups of heads in which Ulysses overlaps its exchange with attention. All but the first group's way in and the
# last one's way out are hidden; more groups would leave a GPU too little work per launch.
HEAD_GROUPS = 4


@dataclass
class SyncKV:
    """The exact ring exchange: the other members' keys, or states, of this very step."""

    schedule: Schedule
    clock: Clock

    def work(self, layer: int) -> Work:
        """What the heads are dealt to Ulysses ranks by."""
        return self.schedule.work(self.clock.step, layer)

    def keys(self, layer: int, heads: Heads, keys: Keys) -> Iterable[KVChunk]:
        return keys.fresh(of_heads(self.schedule.windows(self.clock.step, layer), heads))

    def states(self, layer: int, state: Tensor, axis: Group) -> Tensor:
        return start_others(state, axis)()

    def finish(self) -> None:
        pass


class AttentionPath:
    """One per pipeline. Families hand it q, k and v, and know nothing of ranks or kernels."""

    settings: Acceleration
    grid: Triple
    tokens: TokenLayout
    schedule: Schedule
    chooser: WindowChooser
    others: SyncKV | StaleKV

    def __init__(self, mesh: Mesh, clock: Clock, layers: int, heads: int, linear: bool) -> None:
        self.mesh, self.clock, self.shape, self.linear = mesh, clock, (layers, heads), linear
        self.layers: dict[nn.Module, int] = {}
        self.text_lengths: tuple[int, ...] = ()
        self.attend: Any = attend  # benchmarks time it, and the planner counts in its place
        clock.on_step.append(self._end_step)  # ahead of the journal, which stores the windows

    def configure(self, settings: Acceleration, strategy: Strategy | None, backend: str, seed: int = 0) -> None:
        """Takes effect with the next video."""
        self.settings, self.strategy, self.backend, self.seed = settings, strategy, backend, seed

    @torch.compiler.disable
    def begin_call(self, transformer: nn.Module, grid: Triple) -> None:
        """Before each call of the transformer."""
        if self.clock.tick(transformer) or grid != self.grid:
            tiling = tiling_for(self.settings, grid)
            self.grid = grid
            self.tokens = by_frames(grid, self.mesh) if self.linear else by_tiles(tiling, self.mesh)
            self.schedule = Schedule(self.settings, self.strategy, tiling, self.clock.steps, *self.shape)
            self.chooser = WindowChooser(self.schedule, self.clock, self.mesh, self.seed)
            self.others = (SyncKV if self.settings.kv_exchange == "fresh" else StaleKV)(self.schedule, self.clock)
        if self.clock.branch == 0:
            self.chooser.begin_step()

    def _end_step(self) -> None:
        self.chooser.read_picks()

    def end_video(self) -> None:
        """Frees any old keys."""
        vars(self).pop("others", None)

    def measure_text(self, mask: Tensor) -> None:
        """Each sample's valid text, which stands before its padding. This waits for the device, so once per call."""
        self.text_lengths = tuple(mask.bool().sum(1).tolist())

    @torch.compiler.disable
    def __call__(self, attn: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q, k, v and the result are `[B, S, heads, D]`: this rank's video tokens, then any text.

        The module stands for its layer: a number would make the compiler build each block anew.
        """
        tokens, ring, layer = self.tokens, self.mesh.ring, self.layers[attn]
        if tokens.padding:
            q, k, v = (x[:, tokens.padding :] for x in (q, k, v))
        text = q.shape[1] - tokens.size
        text_keys = self.text_lengths or ((text,) * len(q) if text else ())
        if self.clock.branch == 0 and self.chooser.is_due():
            self.chooser.choose(layer, (q, k, v), text_keys[-1] if text else 0)
        windows = self.schedule.windows(self.clock.step, layer)
        precision = self.settings.attention_precision
        kernel = partial(self.attend, backend=self.backend, precision=precision)

        def attend_heads(q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> Tensor:
            plan = Plan(self.schedule.tiling, of_heads(windows, heads), text_queries=text, text_keys=text_keys)
            if ring.size == 1 or not plan.windows:
                return kernel(q, k, v, plan) if plan.windows else q
            fetch = partial(self.others.keys, layer, heads)
            return ring_attention(kernel, q, k, v, plan, ring, fetch, shared_mean=precision != "exact")

        # A ring already computes while it communicates.
        rounds = HEAD_GROUPS if ring.size == 1 else 1
        assignment = assign_by_work(self.others.work(layer), self.mesh.ulysses.size, rounds)
        out = ulysses(attend_heads, q, k, v, tokens.ulysses_sizes, self.mesh.ulysses, assignment)
        # Contiguous and with no base, whatever the kernel, as a compiled block expects of its attention operator.
        out = out.flatten().view(out.shape).detach()
        return nn.functional.pad(out, (0, 0, 0, 0, tokens.padding, 0)) if tokens.padding else out

    @torch.compiler.disable
    def sum_state(self, attn: nn.Module, state: Tensor) -> Tensor:
        """Linear attention's state, summed over all ranks' tokens."""
        if self.tokens.padding:
            state = torch.zeros_like(state)
        if self.mesh.ulysses.size > 1:
            state = all_sum(state, self.mesh.ulysses.process_group)
        if self.mesh.ring.size > 1:
            state = state + self.others.states(self.layers[attn], state, self.mesh.ring).sum(0)
        return state
