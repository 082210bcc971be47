"""A window's work as dense problems.

Query tiles that see the same keys form one dense problem. Windows that differ only along one axis lie in one slab of
the grid; copied with that axis outermost, each of them is a contiguous slice of the slab.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, chain, product

import torch
from torch import Tensor

from .geometry import Box, Tiles, Tiling, Triple
from .plan import tile_rows

Problems = dict[range, list[range]]
"""For each span of a slab's axis, the rows of the query tiles that see it."""


@dataclass(frozen=True)
class Batch:
    """`count` problems of one shape: the next `queries` queries see `keys` keys, `step` further on each time."""

    queries: int
    first_key: int
    keys: int
    count: int = 1
    step: int = 1

    @property
    def last_start(self) -> int:
        """The first key of the last problem."""
        return self.first_key + (self.count - 1) * self.step


@dataclass(frozen=True)
class Slab:
    query_rows: Tensor
    key_rows: Tensor
    batches: tuple[Batch, ...]


@lru_cache(maxsize=512)
def slabs(tiling: Tiling, window: Triple, query_tiles: Tiles, key_tiles: Tiles, device: torch.device) -> list[Slab]:
    query_rows = tile_rows(tiling, query_tiles)
    key_rows = tile_rows(tiling, key_tiles)
    spans = tiling.spans(window)
    # Slide along the axis on which windows overlap most, since its keys are the ones copied only once.
    axis = max(range(3), key=lambda axis: _overlap(spans[axis]))
    whole_axis = range(tiling.tiles[axis])

    problems_by_slab: dict[Box, Problems] = defaultdict(lambda: defaultdict(list))
    for tile, box in enumerate(tiling.boxes(window)):
        if tile in query_rows:
            slab_box = (*box[:axis], whole_axis, *box[axis + 1 :])
            problems_by_slab[slab_box][box[axis]].append(query_rows[tile])
    return [_slab(tiling, box, axis, problems, key_rows, device) for box, problems in problems_by_slab.items()]


def _overlap(spans: list[range]) -> float:
    """In how many distinct windows a position on the axis lies, on average."""
    return sum(len(span) for span in set(spans)) / len(spans)


def _slab(
    tiling: Tiling, box: Box, axis: int, problems: Problems, key_rows: dict[int, range], device: torch.device
) -> Slab:
    spans = sorted(problems, key=lambda span: span.start)
    seen_positions = set(chain.from_iterable(spans))
    keys_by_position: list[list[range]] = [[] for _ in box[axis]]
    for position in product(*box):
        if position[axis] not in seen_positions:
            continue
        tile = tiling.number(position)
        if tile in key_rows:
            keys_by_position[position[axis]].append(key_rows[tile])

    keys_before = list(accumulate(map(_count_rows, keys_by_position), initial=0))
    batches: list[Batch] = []
    for span in spans:
        first_key = keys_before[span.start]
        keys = keys_before[span.stop] - first_key
        _append_problem(batches, Batch(_count_rows(problems[span]), first_key, keys))
    queries_by_problem = [problems[span] for span in spans]
    return Slab(_index(queries_by_problem, device), _index(keys_by_position, device), tuple(batches))


def _count_rows(tiles: list[range]) -> int:
    return sum(map(len, tiles))


def _append_problem(batches: list[Batch], new: Batch) -> None:
    """As part of the last batch, if it continues it."""
    if not batches:
        batches.append(new)
        return
    last = batches[-1]
    step = new.first_key - last.last_start
    same_keys = last.count == 1 and step == 0 and last.keys == new.keys
    same_shape = last.queries == new.queries and last.keys == new.keys
    evenly_spaced = step > 0 and (last.count == 1 or step == last.step)
    if same_keys:
        batches[-1] = replace(last, queries=last.queries + new.queries)
    elif same_shape and evenly_spaced:
        batches[-1] = replace(last, count=last.count + 1, step=step)
    else:
        batches.append(new)


def _index(groups: list[list[range]], device: torch.device) -> Tensor:
    pieces = [torch.arange(rows.start, rows.stop, device="cpu") for rows in chain.from_iterable(groups)]
    if not pieces:
        return torch.arange(0, device="cpu").to(device)
    return torch.cat(pieces).to(device)
