"""Paged attention on any device: one call to a dense kernel for each sample."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..dense import fused
from .table import PageTable, upload

Kernel = Callable[[Tensor, Tensor, Tensor, bool], Tensor]
"""(q, k, v, causal) on [1, S, H, D]. With `causal`, the queries are the last positions."""

CAUSAL_QUERIES_AT_ONCE = 1024  # bounds the mask's memory, and skips most of the keys that it hides


def attend(q: Tensor, key_pages: Tensor, value_pages: Tensor, table: PageTable, causal: bool, kernel: Kernel) -> Tensor:
    outs = []
    for sample, length in enumerate(table.lengths):
        queries = q[sample : sample + 1]
        if length:
            keys, values = (_sequence(pages, table, sample) for pages in (key_pages, value_pages))
            outs.append(kernel(queries, keys, values, causal))
        else:
            outs.append(torch.zeros_like(queries))
    return _join(outs, dim=0)


def is_view(pages: Tensor, table: PageTable, sample: int) -> bool:
    """Whether the sample's tokens are evenly spaced in memory."""
    if len(table.pages[sample]) <= 1:
        return True
    return _adjoin(pages) and table.consecutive(sample)


def _adjoin(pages: Tensor) -> bool:
    """Whether the pool flattens to [slots, H, D] without a copy."""
    page_size = pages.shape[1]
    return page_size == 1 or pages.stride(0) == page_size * pages.stride(1)


def _sequence(pages: Tensor, table: PageTable, sample: int) -> Tensor:
    """The sample's tokens as [1, length, H, D]: a view if there is one, and otherwise a copy."""
    own, length = table.pages[sample], table.lengths[sample]
    if is_view(pages, table, sample):
        return pages[own[0] : own[-1] + 1].flatten(0, 1)[None, :length]
    positions = torch.arange(length, device=pages.device)
    page_of_token = upload(own, pages.device).long()[positions // table.page_size]
    place_in_page = positions % table.page_size
    if not _adjoin(pages):
        return pages[page_of_token, place_in_page][None]
    # This copies whole rows, where indexing goes element by element.
    return pages.flatten(0, 1).index_select(0, page_of_token * table.page_size + place_in_page)[None]


def torch_kernel(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    if not causal:
        return fused(q, k, v, False)[0]
    # Torch's `is_causal` would make the queries the first positions.
    outs = []
    start = k.shape[1] - q.shape[1]
    for queries in q.split(CAUSAL_QUERIES_AT_ONCE, dim=1):
        stop = start + queries.shape[1]
        bias = q.new_full((1, 1, stop - start, stop), -torch.inf).triu_(start + 1)
        outs.append(fused(queries, k[:, :stop], v[:, :stop], False, bias)[0])
        start = stop
    return _join(outs, dim=1)


def _join(parts: list[Tensor], dim: int) -> Tensor:
    """`torch.cat`, which would copy a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
