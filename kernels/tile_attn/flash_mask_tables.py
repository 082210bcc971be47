"""Build flash-attn 4's tables of blocks from a tile mask: by one Triton kernel, or in torch where that cannot run."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from .mask import NO_TILE
from .optional import notice, summary

MOST_KEY_BLOCKS = 8192  # a row of a table stays in one program's registers


def tables_of_mask(
    tiles: Tensor, columns: Tensor, tile_of_block: Tensor, is_short: Tensor, text_tile: int
) -> list[Tensor]:
    """Return the counts and the lists of each query block's masked key blocks, and then those of its full ones.

    `tiles` is a `TileMask`'s, and `columns` gives each query block's row in it. The text is one more tile: the row
    after the last one, and among the keys `text_tile`.
    """
    build = tables_in_torch
    if len(tile_of_block) <= MOST_KEY_BLOCKS and kernel_works(tiles.device):
        from .triton_backend.flash_tables import flash_tables as build
    return build(tiles, columns, tile_of_block, is_short, text_tile)


def tables_in_torch(
    tiles: Tensor, columns: Tensor, tile_of_block: Tensor, is_short: Tensor, text_tile: int
) -> list[Tensor]:
    seen = tiles.new_zeros(*tiles.shape[:3], text_tile + 1, dtype=torch.bool)
    seen.scatter_(-1, tiles % (text_tile + 1), True)  # `NO_TILE` lands on the text, which all see anyway
    seen = pad(seen[..., :-1], (0, 1, 0, 1), value=True).index_select(3, tile_of_block)
    tables = []
    for listed in (seen & is_short, seen & ~is_short):
        counts = listed.sum(3, dtype=torch.int32)
        blocks = (~listed).argsort(stable=True).int()  # ascending, so the text is last
        tables += [counts.index_select(2, columns), blocks.index_select(2, columns)]
    return tables


@cache
def kernel_works(device: torch.device) -> bool:
    """Return whether the kernel gives torch's tables on this device. A GPU where it does not gets one notice."""
    if device.type != "cuda":
        return False
    tiles = torch.tensor([[[[2, 0], [1, NO_TILE]]]], device=device)
    columns, tile_of_block = (torch.tensor(x, device=device) for x in ([0, 0, 1, 2], [0, 0, 1, 2, 2, 3]))
    is_short = torch.tensor([False, True, False, False, True, False], device=device)
    problem = tiles, columns, tile_of_block, is_short, 3
    try:
        from .triton_backend.flash_tables import flash_tables

        if all(map(torch.equal, flash_tables(*problem), tables_in_torch(*problem))):
            return True
        reason = "its self-check differs from torch"
    except Exception as error:  # Triton may be missing, or lack its compiler
        reason = f"its self-check fails ({summary(error)})"
    notice(f"Going on without the kernel that lists flash-attn's blocks: {reason}.")
    return False
