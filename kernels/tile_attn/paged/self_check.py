"""A paged kernel's self-check: scattered pages and ragged lengths, with NaN in every unused slot."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..geometry import ceil_div
from ..limits import Use
from ..optional import Broken
from ..self_check import Trial, judge
from . import reference
from .table import PageTable

PagedKernel = Callable[[Tensor, Tensor, Tensor, PageTable, bool], Tensor]
"""(q, key_pages, value_pages, table, causal)"""

QUERIES = 130  # more than a block
HEADS = 2
LARGEST_PAGE = 8192  # bounds the check's memory


@cache
def failure(kernel: PagedKernel, use: Use, page_size: int, causal: bool, with_tail: bool) -> Broken | None:
    def trial() -> Trial:
        table = _table(min(page_size, LARGEST_PAGE), with_tail)
        q, keys, values = _inputs(table, use)
        wanted = reference.attend(q.float(), keys, values, table, causal)
        return (wanted,), lambda: (kernel(q, keys, values, table, causal), None)

    return judge(trial, "reference", use.precision)


def _table(page_size: int, with_tail: bool) -> PageTable:
    """Two samples whose pages alternate and run backwards. Page 0 is unused."""
    count = ceil_div(QUERIES, page_size) + 1
    longer, shorter = range(2 * count - 1, 0, -2), range(2 * count - 2, 0, -2)
    tail = page_size // 3 if with_tail else 0
    lengths = len(longer) * page_size - tail, len(shorter) * page_size
    return PageTable((tuple(longer), tuple(shorter)), lengths, page_size)


def _inputs(table: PageTable, use: Use) -> tuple[Tensor, ...]:
    """The global random state is left alone."""
    generator = torch.Generator().manual_seed(0)
    page_count = max(map(max, table.pages)) + 1
    q = torch.randn(len(table.pages), QUERIES, HEADS, use.head_dim, generator=generator, device="cpu")
    pool = torch.randn(2, page_count, table.page_size, HEADS, use.head_dim, generator=generator, device="cpu")
    pool[:, 0] = torch.nan
    for pages, length in zip(table.pages, table.lengths):
        filled = length - (len(pages) - 1) * table.page_size
        pool[:, pages[-1], filled:] = torch.nan
    return q.to(use.device, use.dtype), *pool.to(use.device, use.dtype)
