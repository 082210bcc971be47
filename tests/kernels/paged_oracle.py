"""Paged attention from its definition, token by token and in float64. It shares no code with the kernels."""

import torch

UNUSED_ENTRY = -7


def paged_inputs(page_size, lengths, queries=5, heads=2, head_dim=16, dtype=torch.float32, device="cpu"):
    """The arguments of a call, with pages scattered in a larger pool. Unused slots are NaN, so any use shows."""
    generator = torch.Generator().manual_seed(0)
    counts = [-(-length // page_size) for length in lengths]
    free = (1 + torch.randperm(2 * sum(counts) + 1, generator=generator)).tolist()  # page 0 is never used
    pool = torch.full((len(free) + 1, 2, page_size, heads, head_dim), torch.nan)
    table = []
    for length, count in zip(lengths, counts):
        pages = [free.pop() for _ in range(count)]
        for page, left in zip(pages, range(length, 0, -page_size)):
            pool[page, :, :left].normal_(generator=generator)
        table.append(pages + [UNUSED_ENTRY] * (max(counts) - count))
    q = torch.randn(len(lengths), queries, heads, head_dim, generator=generator)
    key_pages, value_pages = (x.contiguous() for x in pool.to(device, dtype).unbind(1))
    return q.to(device, dtype), key_pages, value_pages, table, list(lengths)


def paged_expected(q, key_pages, value_pages, table, lengths, causal=False):
    """On the CPU."""
    q, key_pages, value_pages = (x.cpu().double() for x in (q, key_pages, value_pages))
    page_size, outs = key_pages.shape[1], []
    for queries, row, length in zip(q, table, lengths):
        positions = torch.arange(length)
        slots = torch.as_tensor(row).long()[positions // page_size], positions % page_size
        scores = torch.einsum("qhd,khd->hqk", queries, key_pages[slots]) / q.shape[-1] ** 0.5
        if causal:
            own = torch.arange(length - len(queries), length)
            scores = scores.masked_fill(positions > own[:, None], -torch.inf)
        outs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value_pages[slots]))
    return torch.stack(outs)
