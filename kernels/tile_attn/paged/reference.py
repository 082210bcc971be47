"""The definition: a sample's pages end to end, every score, then the mask."""

import torch
from einops import einsum
from torch import Tensor

from .table import PageTable


def attend(q: Tensor, key_pages: Tensor, value_pages: Tensor, table: PageTable, causal: bool) -> Tensor:
    out = q.new_zeros(q.shape)
    wide = torch.promote_types(q.dtype, torch.float32)
    _, queries, heads, head_dim = q.shape
    for sample, length in enumerate(table.lengths):
        if length == 0:
            continue
        keys, values = (_end_to_end(pages, table, sample).to(wide) for pages in (key_pages, value_pages))
        later = torch.ones(queries, length, dtype=torch.bool, device=q.device).triu(length - queries + 1)
        for head in range(heads):
            scores = einsum(q[sample, :, head].to(wide), keys[:, head], "q d, k d -> q k") * head_dim**-0.5
            if causal:
                scores = scores.masked_fill(later, -torch.inf)
            out[sample, :, head] = scores.softmax(-1) @ values[:, head]
    return out


def _end_to_end(pages: Tensor, table: PageTable, sample: int) -> Tensor:
    tokens_left = range(table.lengths[sample], 0, -table.page_size)
    return torch.cat([pages[page, :left] for page, left in zip(table.pages[sample], tokens_left)])
