"""Sliding tile attention on any device, from calls to a dense kernel."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from einops import rearrange
from torch import Tensor

from .dense import Dense, Result
from .geometry import Triple
from .plan import Plan
from .slabs import Batch, Slab, slabs

Sparse = Callable[[Tensor, Tensor, Tensor, Plan, bool], Result]
"""(q, k, v, plan, return_lse)"""


def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, dense: Dense, return_lse: bool) -> Result:
    return by_text_length(partial(_attend, dense), q, k, v, plan, return_lse)


def by_text_length(kernel: Sparse, q: Tensor, k: Tensor, v: Tensor, plan: Plan, return_lse: bool) -> Result:
    """For a kernel that reads all the keys that it is given: cut the padded text off, sample by sample if need be."""
    if len(set(plan.text_keys)) > 1:
        results = []
        for sample, (own_q, own_k, own_v) in enumerate(zip(q.split(1), k.split(1), v.split(1))):
            results.append(by_text_length(kernel, own_q, own_k, own_v, plan.of_sample(sample), return_lse))
        return concatenate(results, dim=0)
    keys = plan.video_keys + plan.longest_text
    return kernel(q, k[:, :keys], v[:, :keys], plan, return_lse)


def _attend(dense: Dense, q: Tensor, k: Tensor, v: Tensor, plan: Plan, return_lse: bool) -> Result:
    if plan.dense or not plan.video_queries or not plan.video_keys:
        return _call(dense, q, k, v, return_lse)
    if len(plan.heads) == 1:
        return _one_window(q, k, v, plan, plan.windows[0], dense, return_lse)

    out, lse = _empty(q, return_lse)
    for window, heads in plan.heads.items():
        window_q, window_k, window_v = (_select_heads(x, heads) for x in (q, k, v))
        window_out, window_lse = _one_window(window_q, window_k, window_v, plan, window, dense, return_lse)
        for index, head in enumerate(heads):
            out[:, :, head] = window_out[:, :, index]
            if lse is not None and window_lse is not None:
                lse[:, :, head] = window_lse[:, :, index]
    return out, lse


def _select_heads(x: Tensor, heads: tuple[int, ...]) -> Tensor:
    """`x[:, :, heads]`, with the tokens outermost in memory, as the slabs want them."""
    tokens_first = [x[:, :, head].transpose(0, 1) for head in heads]
    return torch.stack(tokens_first, 2).transpose(0, 1)


def _one_window(q: Tensor, k: Tensor, v: Tensor, plan: Plan, window: Triple, dense: Dense, return_lse: bool) -> Result:
    window = plan.tiling.clip(window)
    if window == plan.tiling.tiles:
        return _call(dense, q, k, v, return_lse)

    batch = len(q)
    # Samples count as heads here, which frees the batch axis for a slab's windows.
    q, k, v = (rearrange(x, "b s h d -> s (b h) d").contiguous() for x in (q, k, v))
    out, lse = _empty(q[None], return_lse)
    for slab in slabs(plan.tiling, window, plan.query_tiles, plan.key_tiles, q.device):
        parts = [_call(dense, *problem, return_lse) for problem in _problems(q, k, v, slab, plan.video_keys)]
        _put((out, lse), slab.query_rows, concatenate([_unbatch(part) for part in parts], dim=1))
    if plan.text_queries:
        text = slice(plan.video_queries, None)
        text_out, text_lse = dense(q[None, text], k[None], v[None], return_lse)
        out[:, text] = text_out
        if lse is not None and text_lse is not None:
            lse[:, text] = text_lse
    out = rearrange(out, "1 s (b h) d -> b s h d", b=batch)
    if lse is not None:
        lse = rearrange(lse, "1 s (b h) -> b s h", b=batch)
    return out, lse


def _problems(q: Tensor, k: Tensor, v: Tensor, slab: Slab, video_keys: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The slab's dense problems, as views of one copy of it. Each is valid until the next is drawn."""
    queries_per_batch = [batch.count * batch.queries for batch in slab.batches]
    queries_by_batch = q.index_select(0, slab.query_rows).split(queries_per_batch)
    text_length = len(k) - video_keys
    # The slab's keys and values, after room for the text.
    copies = [x.new_empty(text_length + len(slab.key_rows), *x.shape[1:]) for x in (k, v)]
    for x, copy in zip((k, v), copies):
        torch.index_select(x, 0, slab.key_rows, out=copy[text_length:])

    for batch, queries in zip(slab.batches, queries_by_batch):
        queries = queries.unflatten(0, (batch.count, batch.queries))
        if not text_length:
            keys, values = (_sliding_windows(copy, batch) for copy in copies)
            yield queries, keys, values
            continue
        for problem in range(batch.count):
            # The text goes just before the window, over keys that the slide has left behind.
            start = batch.first_key + problem * batch.step
            for x, copy in zip((k, v), copies):
                copy[start : start + text_length] = x[video_keys:]
            keys, values = (copy[None, start : start + text_length + batch.keys] for copy in copies)
            yield queries[problem, None], keys, values


def _sliding_windows(x: Tensor, batch: Batch) -> Tensor:
    """`[problem, key, H, D]`, as overlapping views of a slab's keys or values."""
    stop = batch.last_start + batch.keys
    return x[batch.first_key : stop].unfold(0, batch.keys, batch.step).movedim(-1, 1)


def _call(dense: Dense, q: Tensor, k: Tensor, v: Tensor, return_lse: bool) -> Result:
    return dense(q, k, v, return_lse) if k.shape[1] else nothing_seen(q)


def nothing_seen(q: Tensor) -> Result:
    return q.new_zeros(q.shape), q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)


def _empty(q: Tensor, return_lse: bool) -> Result:
    out = q.new_empty(q.shape)
    lse = q.new_empty(q.shape[:3], dtype=torch.float32) if return_lse else None
    return out, lse


def _unbatch(result: Result) -> Result:
    """The batch's queries as one sequence."""
    out, lse = result
    out = out.flatten(0, 1)[None]
    if lse is not None:
        lse = lse.flatten(0, 1)[None]
    return out, lse


def concatenate(parts: list[Result], dim: int) -> Result:
    out = torch.cat([out for out, _ in parts], dim)
    lses = [lse for _, lse in parts if lse is not None]
    if len(lses) < len(parts):
        return out, None
    return out, torch.cat(lses, dim)


def _put(whole: Result, rows: Tensor, part: Result) -> None:
    for target, source in zip(whole, part):
        if target is not None and source is not None:
            target.index_copy_(1, rows, source)
