"""The output error of every candidate window, estimated on a few queries without waiting for the device."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, product

import torch
from torch import Tensor

from fastvideo_cli.attention.blocks import ring_tiles
from fastvideo_cli.attention.strategy import WHOLE
from fastvideo_cli.attention.tokens import by_tiles
from fastvideo_cli.parallel.exchange import all_gather, even_sizes, start_exchange
from fastvideo_cli.parallel.mesh import Group, Mesh
from tile_attn.dense import fused
from tile_attn.geometry import Tiling, Triple

EXTENTS = (1, 3, 5, 7, 9, 13, 19, 27, WHOLE)
TILES_AT_ONCE = 32
TEXT = -1  # in place of a tile's number

Answers = tuple[Tensor, Tensor, Tensor]  # some key tiles' numbers, and the output and log-sum-exp from each


@lru_cache(maxsize=4)
def candidates(tiling: Tiling) -> tuple[Triple, ...]:
    """Every mixture of local and whole axes, cheapest first. The last is dense."""
    windows = {tiling.clip(window) for window in product(EXTENTS, repeat=3)}
    return tuple(sorted(windows, key=lambda window: (tiling.pairs(window), window)))


@dataclass(frozen=True)
class Queries:
    """Sampled queries, in the order of the ranks' shards. The tensors are on the device."""

    counts: list[int]  # how many each rank holds
    rows: Tensor  # where this rank holds its own
    tiles: Tensor  # the tile of each


class ErrorEstimator:
    """Holds the indices that depend only on the tiling and the layout."""

    def __init__(self, tiling: Tiling, mesh: Mesh) -> None:
        self.tiling, self.axis, self.device = tiling, mesh.sequence, mesh.device
        tokens = by_tiles(tiling, mesh)
        # A token's place counts through all ranks' shards in turn.
        self.place_of_token = tokens.order.argsort()
        self.shard_starts = torch.tensor([0, *tokens.sizes], device="cpu").cumsum(0)
        held = torch.tensor([tile for block in ring_tiles(tiling, mesh.ring.size) for tile in block], device="cpu")
        self.tile_of_place = held.repeat_interleave(torch.tensor(tiling.tile_tokens, device="cpu")[held])
        self.extents = self._upload(torch.tensor(candidates(tiling), device="cpu").T)

        # This rank's keys, as batches of tiles that have the same number of rows here.
        own = self.tile_of_place.split(tokens.sizes)[self.axis.rank]
        tiles, lengths = own.unique_consecutive(return_counts=True)
        self.key_batches: list[tuple[Tensor, int]] = []
        for length, alike in groupby(zip(tiles.tolist(), lengths.tolist()), key=lambda run: run[1]):
            numbers = self._upload(torch.tensor([tile for tile, _ in alike], device="cpu"))
            self.key_batches += [(batch, length) for batch in numbers.split(TILES_AT_ONCE)]

    def _upload(self, x: Tensor) -> Tensor:
        return x.contiguous().to(self.device, non_blocking=True)

    def locate(self, samples: Tensor) -> list[Queries]:
        """Each row of `samples` holds raster positions. All go to the device in one upload."""
        places = self.place_of_token[samples].sort().values
        shard_bounds = torch.searchsorted(places, self.shard_starts.repeat(len(places), 1))
        rows = places - self.shard_starts[self.axis.rank]
        rows, tiles = self._upload(torch.stack([rows, self.tile_of_place[places]]))
        return [
            Queries(counts, rows[sample].split(counts)[self.axis.rank], tiles[sample])
            for sample, counts in enumerate(shard_bounds.diff().tolist())
        ]

    def errors(self, q: Tensor, k: Tensor, v: Tensor, text: int, sampled: Queries) -> Tensor:
        """Each candidate's relative output error, `[candidates, heads]`.

        q, k and v are one sample's `[S, heads, D]`, as this rank holds them. The sampled queries go to every rank,
        which answers them from each of its key tiles apart. A window's output is then a weighted sum of those answers.
        """
        queries = all_gather(q.index_select(0, sampled.rows), 0, sampled.counts, self.axis.process_group)
        answers = self._answer(queries, k, v, text)
        return _relative_errors(self._sum_by_window(queries, sampled.tiles, answers), self.axis)

    def _answer(self, queries: Tensor, k: Tensor, v: Tensor, text: int) -> list[Answers]:
        batches = list(self.key_batches)
        if text and self.axis.rank == 0:
            batches.append((self.extents.new_full((1,), TEXT), text))
        answers, start = [], 0
        for tiles, length in batches:
            stop = start + len(tiles) * length
            keys, values = (x[start:stop].unflatten(0, (-1, length)) for x in (k, v))
            out, lse = fused(queries.expand(len(tiles), -1, -1, -1).contiguous(), keys, values, True)
            assert lse is not None
            answers.append((tiles, out, lse))
            start = stop
        return answers

    def _sum_by_window(self, queries: Tensor, query_tiles: Tensor, answers: Sequence[Answers]) -> Tensor:
        """`[query, candidate, head, D + 1]`: the weighted sum of this rank's answers, beside the sum of the weights."""
        count, heads, width = queries.shape
        peak = queries.new_full((count, heads), -torch.inf, dtype=torch.float32)
        for _, _, lse in answers:
            peak = torch.maximum(peak, lse.amax(0))
        peak = all_gather(peak[None], 0, [1] * self.axis.size, self.axis.process_group).amax(0)
        sums = peak.new_zeros(count, len(candidates(self.tiling)), heads * (width + 1))
        for first in range(0, len(answers), TILES_AT_ONCE):
            key_tiles, out, lse = (torch.cat(parts) for parts in zip(*answers[first : first + TILES_AT_ONCE]))
            weight = (lse - peak).exp()[..., None]
            weighted = torch.cat([out * weight, weight], dim=-1).flatten(2).transpose(0, 1)
            sums.baddbmm_(self._visible(query_tiles, key_tiles).to(sums.dtype), weighted)
        return sums.unflatten(2, (heads, width + 1))

    def _visible(self, query_tiles: Tensor, key_tiles: Tensor) -> Tensor:
        """`[query, candidate, key tile]`. Every window sees the text."""
        on_each_axis = []
        positions = self._positions(query_tiles), self._positions(key_tiles)
        for count, extent, query, key in zip(self.tiling.tiles, self.extents, *positions):
            start = torch.minimum((query[:, None] - extent // 2).clamp(min=0), count - extent)[..., None]
            on_each_axis.append((key >= start) & (key < start + extent[:, None]))
        in_time, in_height, in_width = on_each_axis
        return (in_time & in_height & in_width) | (key_tiles == TEXT)

    def _positions(self, tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """In the grid of tiles. `torch.unravel_index` would upload the grid's shape, and wait."""
        _, rows, columns = self.tiling.tiles
        return tiles // (rows * columns), tiles // columns % rows, tiles % columns


@lru_cache(maxsize=4)
def estimator_for(tiling: Tiling, mesh: Mesh) -> ErrorEstimator:
    return ErrorEstimator(tiling, mesh)


def _relative_errors(sums: Tensor, axis: Group) -> Tensor:
    """Each rank adds up all ranks' sums for a share of the heads, and compares each window with the last."""
    shares = even_sizes(sums.shape[2], axis.size)
    if axis.size > 1:
        sums = start_exchange(sums[None].split(shares, dim=3), 0, [1] * axis.size, axis.process_group)().sum(0)
    outputs = sums[..., :-1].div_(sums[..., -1:].clamp(min=1e-30))
    dense = outputs[:, -1:].clone()
    errors = torch.linalg.vector_norm(outputs.sub_(dense), dim=(0, 3)) / torch.linalg.vector_norm(dense, dim=(0, 3))
    return all_gather(errors, 1, shares, axis.process_group)
