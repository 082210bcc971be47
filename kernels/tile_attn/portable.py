"""Sliding tile attention on any device, from calls to a dense kernel."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from einops import rearrange
from torch import Tensor

from .dense import Dense, Result
from .geometry import Triple
from .plan import Plan
from .slabs import Slab, slabs

Sparse = Callable[[Tensor, Tensor, Tensor, Plan, bool], Result]
"""(q, k, v, plan, return_lse)"""


def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, dense: Dense, return_lse: bool) -> Result:
    return by_text_length(partial(_attend, dense), q, k, v, plan, return_lse)


def by_text_length(kernel: Sparse, q: Tensor, k: Tensor, v: Tensor, plan: Plan, return_lse: bool) -> Result:
    """For a kernel that reads all the keys that it is given: cut the padded text off, sample by sample if need be."""
    if len(set(plan.text_keys)) > 1:
        samples = zip(q.split(1), k.split(1), v.split(1), plan.text_keys)
        parts = [
            by_text_length(kernel, q, k, v, replace(plan, text_keys=(text,)), return_lse) for q, k, v, text in samples
        ]
        return _join(parts, 0)
    keys = plan.video_keys + plan.longest_text
    return kernel(q, k[:, :keys], v[:, :keys], plan, return_lse)


def _attend(dense: Dense, q: Tensor, k: Tensor, v: Tensor, plan: Plan, return_lse: bool) -> Result:
    if plan.dense or not plan.video_queries or not plan.video_keys:
        return _call(dense, q, k, v, return_lse)
    if len(plan.heads) == 1:
        return _one_window(q, k, v, plan, plan.windows[0], dense, return_lse)

    out, lse = _empty(q, return_lse)
    for window, heads in plan.heads.items():
        # Gathered with the tokens outermost, as the slabs want them.
        own_q, own_k, own_v = (
            torch.stack([x[:, :, head].transpose(0, 1) for head in heads], 2).transpose(0, 1) for x in (q, k, v)
        )
        own_out, own_lse = _one_window(own_q, own_k, own_v, plan, window, dense, return_lse)
        for place, head in enumerate(heads):
            out[:, :, head] = own_out[:, :, place]
            if lse is not None and own_lse is not None:
                lse[:, :, head] = own_lse[:, :, place]
    return out, lse


def _one_window(q: Tensor, k: Tensor, v: Tensor, plan: Plan, window: Triple, dense: Dense, return_lse: bool) -> Result:
    window = plan.tiling.clip(window)
    if window == plan.tiling.tiles:
        return _call(dense, q, k, v, return_lse)

    batch, video = len(q), plan.video_queries
    # Samples count as heads here, which frees the batch axis for a slab's windows.
    q, k, v = (rearrange(x, "b s h d -> s (b h) d").contiguous() for x in (q, k, v))
    out, lse = _empty(q[None], return_lse)
    for slab in slabs(plan.tiling, window, plan.query_tiles, plan.key_tiles, q.device):
        parts = [_call(dense, *problem, return_lse) for problem in _problems(q, k, v, slab, plan.video_keys)]
        _put((out, lse), slab.query_rows, _join([_unbatch(part) for part in parts], 1))
    if plan.text_queries:
        text_out, text_lse = dense(q[None, video:], k[None], v[None], return_lse)
        out[:, video:] = text_out
        if lse is not None and text_lse is not None:
            lse[:, video:] = text_lse
    out = rearrange(out, "1 s (b h) d -> b s h d", b=batch)
    return out, None if lse is None else rearrange(lse, "1 s (b h) -> b s h", b=batch)


def _problems(q: Tensor, k: Tensor, v: Tensor, slab: Slab, video_keys: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The slab's dense problems, as views of one copy of it. Each is valid until the next is drawn."""
    queries = q.index_select(0, slab.query_rows).split([batch.count * batch.queries for batch in slab.batches])
    text = len(k) - video_keys
    copies = [x.new_empty(text + len(slab.key_rows), *x.shape[1:]) for x in (k, v)]
    for x, copy in zip((k, v), copies):
        torch.index_select(x, 0, slab.key_rows, out=copy[text:])

    for batch, rows in zip(slab.batches, queries):
        rows = rows.unflatten(0, (batch.count, batch.queries))
        if not text:
            stop = batch.first_key + (batch.count - 1) * batch.step + batch.keys
            keys, values = (x[batch.first_key : stop].unfold(0, batch.keys, batch.step).movedim(-1, 1) for x in copies)
            yield rows, keys, values
            continue
        for i in range(batch.count):
            # The text goes just before the window, over keys that the slide has left behind.
            start = batch.first_key + i * batch.step
            for x, copy in zip((k, v), copies):
                copy[start : start + text] = x[video_keys:]
            keys, values = (x[None, start : start + text + batch.keys] for x in copies)
            yield rows[i, None], keys, values


def _call(dense: Dense, q: Tensor, k: Tensor, v: Tensor, return_lse: bool) -> Result:
    return dense(q, k, v, return_lse) if k.shape[1] else nothing_seen(q)


def nothing_seen(q: Tensor) -> Result:
    return q.new_zeros(q.shape), q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)


def _empty(q: Tensor, return_lse: bool) -> Result:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32) if return_lse else None


def _unbatch(result: Result) -> Result:
    out, lse = result
    return out.flatten(0, 1)[None], None if lse is None else lse.flatten(0, 1)[None]


def _join(parts: list[Result], dim: int) -> Result:
    lses = [lse for _, lse in parts if lse is not None]
    return torch.cat([out for out, _ in parts], dim), torch.cat(lses, dim) if len(lses) == len(parts) else None


def _put(whole: Result, rows: Tensor, part: Result) -> None:
    for target, source in zip(whole, part):
        if target is not None and source is not None:
            target.index_copy_(1, rows, source)
