"""Which tokens each rank holds, and in what order."""

from functools import lru_cache

import torch
from torch import Tensor

from fastvideo_cli.attention.blocks import count_tokens, ring_tiles
from fastvideo_cli.parallel.exchange import all_gather, even_sizes
from fastvideo_cli.parallel.mesh import Mesh
from tile_attn.geometry import Tiling, Triple


class TokenLayout:
    """An order of the video's tokens, cut into one shard per rank. Tokens are reordered once on the way into the
    blocks and once on the way out, since everything in a block but attention works token by token."""

    def __init__(self, order: Tensor, sizes: list[int], mesh: Mesh, unit: int = 1) -> None:
        self.order, self.sizes, self.axis = order, sizes, mesh.sequence
        self.size = sizes[self.axis.rank]
        self.ulysses_sizes = sizes[mesh.ring.rank * mesh.ulysses.size :][: mesh.ulysses.size]
        # Stock modules reshape with -1, which fails on no tokens. So an empty shard holds a spare `unit`,
        # which attention and `gather` leave out.
        self.padding = 0 if self.size else unit
        self.index = torch.cat([order.split(sizes)[self.axis.rank], order[: self.padding]]).to(mesh.device)
        self.inverse = order.argsort().to(mesh.device)

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens, from all of them in raster order."""
        return x.index_select(dim, self.index.to(x.device))

    def gather(self, x: Tensor) -> Tensor:
        """All tokens in raster order, from each rank's `[B, S, ...]`."""
        return all_gather(x[:, : self.size], 1, self.sizes, self.axis.process_group).index_select(1, self.inverse)


@lru_cache(maxsize=4)
def by_tiles(tiling: Tiling, mesh: Mesh) -> TokenLayout:
    """Each ring member gets a block of tiles, in tile order, and its Ulysses ranks share that evenly."""
    blocks, tokens_of = ring_tiles(tiling, mesh.ring.size), tiling.order.split(list(tiling.tile_tokens))
    sizes = [size for block in blocks for size in even_sizes(count_tokens(tiling, block), mesh.ulysses.size)]
    return TokenLayout(torch.cat([tokens_of[tile] for block in blocks for tile in block]), sizes, mesh)


@lru_cache(maxsize=4)
def by_frames(grid: Triple, mesh: Mesh) -> TokenLayout:
    frame = grid[1] * grid[2]
    sizes = [frames * frame for frames in even_sizes(grid[0], mesh.sequence.size)]
    return TokenLayout(torch.arange(sum(sizes), device="cpu"), sizes, mesh, unit=frame)
