"""A tile mask as the tables that the kernel walks. They are built on the device, and the host waits for nothing."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import ceil_div
from ..plan import Plan
from .configs import Config
from .tables import KeyBlock, Layout, QueryBlock, Tables, integers, window_tables

FULL, SHORT, UNUSED = range(3)  # the kinds of key block, in the order that they are listed
ROWS = KeyBlock._fields.index("rows")
SLOT = QueryBlock._fields.index("slot")
FIRST = QueryBlock._fields.index("first")


class _Template(NamedTuple):
    """What does not depend on the mask."""

    queries: Tensor
    """[blocks, QueryBlock] of one dense head: the text's, then the video's."""
    keys: Tensor
    """[blocks, KeyBlock] that those list."""
    blocks_of_tile: Tensor
    """[tiles + 1, most blocks, KeyBlock]; those past a tile's end have no rows."""


def mask_tables(plan: Plan, config: Config, device: torch.device) -> Tables:
    """For one sample. Each head has query blocks of its own, and each of its query tiles a list of key blocks."""
    assert plan.mask is not None
    layout = Layout(
        plan.tiling, plan.query_tiles, plan.key_tiles, plan.text_queries, config.block_m, config.block_n, per_tile=True
    )
    template = _template(layout, device)
    blocks = template.blocks_of_tile[plan.mask.tiles[0]].flatten(2, 3)
    heads, query_tiles, width, fields = blocks.shape

    rows = blocks[..., ROWS]
    kinds = torch.full_like(rows, SHORT, dtype=torch.uint8)
    kinds.masked_fill_(rows == config.block_n, FULL).masked_fill_(rows == 0, UNUSED)
    blocks = blocks.gather(2, kinds.argsort(stable=True)[..., None].expand(-1, -1, -1, fields))
    first = len(template.keys) + width * torch.arange(heads * query_tiles, device=device).view(heads, -1)
    bounds = torch.stack([first, first + (kinds == FULL).sum(2), first + (kinds != UNUSED).sum(2)], dim=2)

    text_blocks = ceil_div(plan.text_queries, config.block_m)
    queries = template.queries.repeat(heads, 1, 1)
    queries[:, text_blocks:, FIRST:] = bounds.index_select(1, template.queries[text_blocks:, SLOT])
    per_head = len(template.queries)
    head_entries = tuple((head, head * per_head, per_head) for head in range(heads))
    keys = torch.cat([template.keys, blocks.flatten(0, 2)])
    return Tables(integers(head_entries, device), queries.flatten(0, 1), keys, per_head)


@lru_cache(maxsize=64)
def _template(layout: Layout, device: torch.device) -> _Template:
    tiling = layout.tiling
    queries, keys = window_tables(layout, tiling.tiles)
    held = tiling.expand(layout.key_tiles)
    blocks_of_tile: list[list[KeyBlock]] = [[] for _ in range(tiling.count + 1)]
    for block in map(KeyBlock._make, keys.tolist()):
        if block.rows:
            blocks_of_tile[held[block.slot]].append(block)
    most = max(map(len, blocks_of_tile))
    padded = [blocks + [KeyBlock()] * (most - len(blocks)) for blocks in blocks_of_tile]
    tables = queries, keys, torch.tensor(padded, dtype=torch.int32, device="cpu")
    return _Template(*(x.to(device, non_blocking=True) for x in tables))
