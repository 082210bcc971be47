# mypy: allow-untyped-defs
"""`tile_attn.correction` in one pass over q and the output: the online softmax goes on where attention stopped."""

from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..correction import log_largest_tile, skipped_bias
from ..geometry import ceil_div
from ..plan import Plan
from .steps import LOG2_E
from .tables import slots

BLOCK = 64  # of queries, and of tiles


def correct(q: Tensor, mean_keys: Tensor, mean_values: Tensor, out: Tensor, lse: Tensor, plan: Plan) -> None:
    """Update one sample's `out` and `lse` in place."""
    bias = skipped_bias(plan).contiguous()
    heads, query_tiles, key_tiles = bias.shape
    with torch.cuda.device(q.device) if q.is_cuda else nullcontext():
        correction[query_tiles, heads, ceil_div(max(plan.tiling.tile_tokens), BLOCK)](
            q, q.stride()[1:3], out, out.stride()[1:3], lse, lse.stride()[1:3],
            mean_keys.contiguous(), mean_values.contiguous(), bias, slots(plan.tiling, plan.query_tiles, q.device),
            log_largest_tile(plan), key_tiles, D=q.shape[-1], BLOCK=BLOCK, num_warps=8, num_stages=2,
        )  # fmt: skip


@triton.jit(do_not_specialize=["key_tiles"])
def correction(
    q, q_strides, out, out_strides, lse, lse_strides, mean_keys, mean_values, bias, slot_table,
    log_largest, key_tiles, D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program takes a block of one query tile, of one head."""
    slot, head, heads = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(1)
    in_tile = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    own = in_tile < tl.load(slot_table + 3 * slot + 1)
    rows = (tl.load(slot_table + 3 * slot) + in_tile).to(tl.int64)
    channels = tl.arange(0, D)
    query = tl.load(q + head * q_strides[1] + rows[:, None] * q_strides[0] + channels, own[:, None], 0.0)
    out += head * out_strides[1] + rows[:, None] * out_strides[0] + channels
    lse += head * lse_strides[1] + rows * lse_strides[0]
    bias += (head * tl.num_programs(0) + slot) * key_tiles

    # With the log-sum-exp as the peak, the weights so far sum to 1. A finite floor keeps -inf from meeting itself.
    acc = tl.load(out, own[:, None], 0.0).to(tl.float32)
    peak = tl.maximum(tl.load(lse, own, 0.0) * LOG2_E, -1e30)
    total = tl.full((BLOCK,), 1.0, tl.float32)
    for start in range(0, key_tiles, BLOCK):
        tiles = start + tl.arange(0, BLOCK)
        exists = tiles < key_tiles
        offsets = (tiles[:, None] * heads + head) * D + channels
        keys = tl.load(mean_keys + offsets, exists[:, None], 0.0)
        log_sizes = tl.load(bias + tiles, exists, float("-inf")) + log_largest
        scores = (tl.dot(query, keys.T) * D**-0.5 + log_sizes[None, :]) * LOG2_E
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        values = tl.load(mean_values + offsets, exists[:, None], 0.0)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None])
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    tl.store(out, (acc / total[:, None]).to(query.dtype), own[:, None])
    tl.store(lse, (peak + tl.log2(total)) / LOG2_E, own)
