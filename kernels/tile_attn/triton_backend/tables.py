"""A plan as the integer tables that the kernel walks.

A range of keys is cut into blocks from its end, so a short block reaches back over earlier keys, which are masked.
Reaching forward would read padded text, which may hold anything.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import Tiling, Triple
from ..plan import Plan, Tiles, seen_tiles, tile_rows
from .configs import Config

COLUMN_ALIGNMENT = 16  # In fp8, v is stored transposed, and a load must start on a multiple of 16 bytes.


class QueryBlock(NamedTuple):
    start: int = 0
    rows: int = 0
    slot: int = 0
    """Where its scale is: the place of its tile among those held. The text has the last slot."""
    first: int = 0
    """Its key blocks: full ones from `first`, short ones from `short` up to `end`."""
    short: int = 0
    end: int = 0


class KeyBlock(NamedTuple):
    stop: int = 0
    rows: int = 0
    slot: int = 0
    column_stop: int = 0


class Tables(NamedTuple):
    heads: Tensor
    """[heads, 3], the heaviest first: a head, where its window's query blocks start, and how many they are."""
    queries: Tensor
    """[blocks, QueryBlock]: for each window the text's blocks, then the video's, the heaviest first."""
    keys: Tensor
    """[blocks, KeyBlock]"""
    most_blocks: int
    """Of queries, for any of these heads."""


def tables(plan: Plan, config: Config, per_tile: bool, device: torch.device) -> Tables:
    """With `per_tile` no block spans two tiles, so that it has one 8-bit scale."""
    layout = _Layout(plan.tiling, plan.query_tiles, plan.key_tiles, plan.text_queries, *config[:2], per_tile)
    table = _tables_by_layout(plan.tiling, plan.text_queries, device).setdefault(layout, _GrowingTable(layout, device))
    windows = sorted(plan.heads, key=plan.tiling.pairs, reverse=True)
    places = [table.place(window) for window in windows]
    heads = tuple(
        (head, place.start, len(place)) for window, place in zip(windows, places) for head in plan.heads[window]
    )
    return Tables(integers(heads, device), table.queries, table.keys, max(map(len, places)))


@lru_cache(maxsize=1 << 15)
def integers(values: tuple, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


@lru_cache(maxsize=256)
def slots(tiling: Tiling, tiles: Tiles, device: torch.device) -> Tensor:
    """[tiles, 3]: each tile's first row, its number of rows, and where it ends in a transposed v."""
    spans = zip(tile_rows(tiling, tiles).values(), column_stops(tiling, tiles)[1:])
    rows = [(span.start, len(span), column) for span, column in spans]
    return torch.tensor(rows or [(0, 0, 0)], dtype=torch.int32, device="cpu").to(device)


@lru_cache(maxsize=256)
def column_stops(tiling: Tiling, tiles: Tiles) -> list[int]:
    return list(accumulate((aligned(len(rows)) for rows in tile_rows(tiling, tiles).values()), initial=0))


def aligned(columns: int) -> int:
    return -(-columns // COLUMN_ALIGNMENT) * COLUMN_ALIGNMENT


class _Layout(NamedTuple):
    tiling: Tiling
    query_tiles: Tiles
    key_tiles: Tiles
    text_queries: int
    block_m: int
    block_n: int
    per_tile: bool


class _GrowingTable:
    """One layout's blocks on the device. Each window's are appended when it is first used."""

    queries: Tensor
    keys: Tensor

    def __init__(self, layout: _Layout, device: torch.device) -> None:
        self.layout, self.device = layout, device
        self.places: dict[Triple, range] = {}

    def place(self, window: Triple) -> range:
        """The window's rows of `queries`."""
        if window not in self.places:
            queries, keys = (x.to(self.device, non_blocking=True) for x in _window_tables(self.layout, window))
            count = len(queries)
            if self.places:
                queries[:, QueryBlock._fields.index("first") :] += len(self.keys)
                queries, keys = torch.cat([self.queries, queries]), torch.cat([self.keys, keys])
            self.queries, self.keys = queries, keys
            self.places[window] = range(len(queries) - count, len(queries))
        return self.places[window]


@lru_cache(maxsize=4)
def _tables_by_layout(tiling: Tiling, text_queries: int, device: torch.device) -> dict[_Layout, _GrowingTable]:
    """Only the last few sizes and prompts keep theirs. On a ring, each has a layout for every member's keys."""
    return {}


def _window_tables(layout: _Layout, window: Triple) -> tuple[Tensor, Tensor]:
    tiling, query_tiles, key_tiles, text_queries, block_m, block_n, per_tile = layout
    query_rows, key_rows = tile_rows(tiling, query_tiles), tile_rows(tiling, key_tiles)
    query_slot, key_slot = ({tile: slot for slot, tile in enumerate(rows)} for rows in (query_rows, key_rows))
    columns = column_stops(tiling, key_tiles)
    keys: list[KeyBlock] = []
    listed: dict[tuple[int, ...], tuple[int, int, int]] = {}

    def query_blocks(rows: range, slot: int, seen: tuple[int, ...]) -> list[QueryBlock]:
        if seen not in listed:
            runs = [(key_slot[tile], key_rows[tile]) for tile in seen]
            blocks = [
                KeyBlock(stop, min(block_n, stop - run.start), place, columns[place + 1] - (run.stop - stop))
                for place, run in (runs if per_tile else _merged(runs))
                for stop in reversed(range(run.stop, run.start, -block_n))
            ]
            full = sum(block.rows == block_n for block in blocks)
            listed[seen] = len(keys), len(keys) + full, len(keys) + len(blocks)
            keys.extend(sorted(blocks, key=lambda block: block.rows < block_n))
        return [QueryBlock(start, min(block_m, rows.stop - start), slot, *listed[seen]) for start in rows[::block_m]]

    video: list[QueryBlock] = []
    for seen, group in groupby(seen_tiles(tiling, window, query_tiles, key_tiles).items(), key=lambda item: item[1]):
        runs = [(query_slot[tile], query_rows[tile]) for tile, _ in group]
        for slot, rows in runs if per_tile else _merged(runs):
            video += query_blocks(rows, slot, seen)
    video.sort(key=lambda block: block.first - block.end)

    start = sum(map(len, query_rows.values()))
    text = query_blocks(range(start, start + text_queries), len(query_rows), tuple(key_rows))
    keys.append(KeyBlock())  # An empty tensor would have no address to give the kernel.
    query_table, key_table = (torch.tensor(rows, dtype=torch.int32, device="cpu") for rows in (text + video, keys))
    return query_table, key_table


def _merged(runs: Iterable[tuple[int, range]]) -> list[tuple[int, range]]:
    merged: list[tuple[int, range]] = []
    for slot, rows in runs:
        if merged and merged[-1][1].stop == rows.start:
            rows = range(merged.pop()[1].start, rows.stop)
        merged.append((slot, rows))
    return merged
