"""Keys from an earlier step in place of this step's: `--kv-exchange stale` and `frozen`.

`stale` is DistriFusion's method (Li et al., 2024). Both are approximate.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastvideo_cli.attention.blocks import count_tokens, needed_tiles
from fastvideo_cli.attention.position import Clock
from fastvideo_cli.attention.ring import Keys, KVChunk
from fastvideo_cli.attention.schedule import Schedule
from fastvideo_cli.attention.strategy import Windows, of_heads
from fastvideo_cli.parallel.heads import Heads, Work, assign_by_work
from fastvideo_cli.parallel.linear import start_others
from fastvideo_cli.parallel.mesh import Group


def windows_to_keep(schedule: Schedule, step: int, layer: int) -> Windows:
    """What the keys sent at `step` must cover: the next step's windows, or all later ones if they are frozen."""
    last = schedule.steps if schedule.settings.kv_exchange == "frozen" else step + 2
    rows = {schedule.windows(later, layer) for later in range(step + 1, last)}
    widest = (tuple(map(max, zip(*map(schedule.tiling.clip, head)))) for head in zip(*rows))
    return tuple((t, h, w) for t, h, w in widest)


def kept_rows(schedule: Schedule, ring_size: int, ulysses: int) -> int:
    """The most (token, head) pairs that one rank holds for one guidance branch."""
    tiling, first = schedule.tiling, schedule.settings.warmup - 1
    last = min(first + 1, schedule.steps - 1) if schedule.settings.kv_exchange == "frozen" else schedule.steps - 1
    assignments = [assign_by_work(schedule.total_work(layer), ulysses, 1) for layer in range(schedule.layers)]
    most = 0
    for step in range(first, last):
        rows = [windows_to_keep(schedule, step, layer) for layer in range(schedule.layers)]
        received = {
            window: [
                sum(count_tokens(tiling, tiles) for j, tiles in enumerate(row) if j != i)
                for i, row in enumerate(needed_tiles(tiling, ring_size, window))
            ]
            for window in {window for row in rows for window in row}
        }
        for rank in range(ulysses):
            windows = [
                window
                for row, assignment in zip(rows, assignments)
                for window in of_heads(row, assignment.heads_of(rank))
            ]
            for ring_rank in range(ring_size):
                most = max(most, sum(received[window][ring_rank] for window in windows))
    return most


@dataclass
class Kept:
    step: int
    windows: Windows
    chunks: list[KVChunk]


class StaleKV:
    """One video's buffers, per layer and guidance branch. It stands in for `SyncKV`."""

    def __init__(self, schedule: Schedule, clock: Clock) -> None:
        self.schedule, self.clock = schedule, clock
        self.kept: dict[tuple[int, int], Kept] = {}
        self.in_flight: list[KVChunk] = []
        self._work = [schedule.total_work(layer) for layer in range(schedule.layers)]

    def work(self, layer: int) -> Work:
        """A head must stay on the Ulysses rank that holds its buffers. So the heads are dealt once, by their work
        over the whole video as it is known at its start."""
        return self._work[layer]

    def keys(self, layer: int, heads: Heads, keys: Keys) -> Iterable[KVChunk]:
        windows = self.schedule.windows(self.clock.step, layer)

        def send(later: Windows) -> list[KVChunk]:
            own = of_heads(later, heads)
            return [chunk for distance in range(1, keys.axis.size) for chunk in keys.send(own, distance)]

        return self._exchange(layer, windows, lambda: list(keys.fresh(of_heads(windows, heads))), send)

    def states(self, layer: int, state: Tensor, axis: Group) -> Tensor:
        def send(_: Any = None) -> list[KVChunk]:
            return [KVChunk((), (), start_others(state, axis))]

        return next(iter(self._exchange(layer, (), send, send))).handle()

    def finish(self) -> None:
        """Wait for what is in flight, which frees the buffers that it was sent from."""
        while self.in_flight:
            self.in_flight.pop(0).handle()

    def _exchange(
        self,
        layer: int,
        windows: Windows,
        fresh: Callable[[], list[KVChunk]],
        send: Callable[[Windows], list[KVChunk]],
    ) -> list[KVChunk]:
        self.finish()
        schedule, step, slot = self.schedule, self.clock.step, (layer, self.clock.branch)
        kept = self.kept.get(slot)
        # Decided from all heads' windows, so that the result does not depend on how Ulysses divides them.
        if kept and not (kept.step >= self.clock.expert_since and all(map(self._covers, kept.windows, windows))):
            kept = None
        chunks = kept.chunks if kept else fresh()
        if step + 1 == schedule.steps:
            self.kept.pop(slot, None)
        elif step + 1 >= schedule.settings.warmup and (not kept or schedule.settings.kv_exchange == "stale"):
            later = windows_to_keep(schedule, step, layer)
            self.kept[slot] = Kept(step, later, send(later))
            self.in_flight = list(self.kept[slot].chunks)
        return chunks

    def _covers(self, kept: tuple[int, ...], window: tuple[int, ...]) -> bool:
        return all(have >= need for have, need in zip(kept, self.schedule.tiling.clip(window)))
