"""Other attention kernels, each made ready for one problem.

A peer gets its inputs in the layout that it likes, and its mask and compilation are not timed.
"""

from collections.abc import Callable
from functools import partial
from math import gcd

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import one_hot, pad, scaled_dot_product_attention

from tile_attn import flash, sage, st_attn
from tile_attn.backends import attend, check_plan, choose_backend
from tile_attn.limits import capability
from tile_attn.plan import Plan

Run = Callable[[], Tensor]
"""Computes the output [B, S, H, D]."""

Peer = Callable[[Tensor, Tensor, Tensor, Plan], Run]
"""Raises if it cannot run here."""


def dense_sdpa(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Run:
    q, k, v = _heads_first(q, k, v)
    return lambda: scaled_dot_product_attention(q, k, v).transpose(1, 2)


def dense_cudnn(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Run:
    if not q.is_cuda:
        raise ValueError("it needs an NVIDIA GPU")
    attend = dense_sdpa(q, k, v, plan)

    def run() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return attend()

    return run


def dense_flash(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Run:
    choose_backend("flash", q.device, q.dtype, q.shape[-1])
    kernel, q, k, v = flash.kernel(capability(q.device)), q.contiguous(), k.contiguous(), v.contiguous()
    return lambda: kernel(q, k, v, False)[0]


def dense_sage(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Run:
    choose_backend("sage", q.device, q.dtype, q.shape[-1], "int8")
    if not sage.fits(plan):
        raise ValueError(f"it needs {sage.FEWEST_KEYS} tokens or more")
    return partial(attend, q, k, v, plan, "sage", precision="int8")


def flex(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Run:
    # On a CPU it is fastest with a whole tile as its block.
    tile = gcd(*plan.tiling.tile_tokens)
    block = tile if q.device.type == "cpu" and tile % 128 == 0 else 128
    return _compiled_flex(q, k, v, block_mask(plan, (block, block), q.device), {})


def flex_on_flash(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Run:
    if 4 not in flash.installed()[0] or not q.is_cuda:
        raise ValueError("it needs flash-attn 4 and an NVIDIA GPU")
    block = 128 if capability(q.device)[0] == 9 else 256, 128
    return _compiled_flex(q, k, v, block_mask(plan, block, q.device), {"BACKEND": "FLASH"})


def st_attn_alone(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Run:
    """As its authors time it: without the copies that our `st-attn` backend makes for it."""
    choose_backend("st-attn", q.device, q.dtype, q.shape[-1])
    check_plan("st-attn", plan)
    st_attn.check(plan)
    call = st_attn.prepared(q[0], k[0], v[0], plan, 0)
    return lambda: call()[:, :, : q.shape[1]].transpose(1, 2)


DENSE_PEERS: dict[str, Peer] = {
    "dense-cudnn": dense_cudnn,
    "dense-sdpa": dense_sdpa,
    "dense-flash": dense_flash,
    "dense-sage": dense_sage,
}
SPARSE_PEERS: dict[str, Peer] = {"flex": flex, "flex-flash": flex_on_flash, "st-attn-alone": st_attn_alone}


def block_mask(plan: Plan, block: tuple[int, int], device: torch.device) -> BlockMask:
    """FlexAttention's mask, from the tiles: its own builder would evaluate every query-key pair."""
    tiling = plan.tiling
    seen = torch.stack([tiling.seen(window) for window in plan.windows])
    tile_of = torch.repeat_interleave(torch.tensor(tiling.tile_tokens))
    # Rows past the last token belong to one more tile, which nothing sees.
    tile_of = pad(tile_of, (0, -len(tile_of) % (block[0] * block[1] // gcd(*block))), value=seen.shape[1])
    seen = pad(seen, (0, 1, 0, 1))
    rows, columns = (
        one_hot(tile_of.view(-1, size)[: -(-tiling.tokens // size)], seen.shape[1]).amax(1).float() for size in block
    )
    some, full = rows @ seen.float() @ columns.T > 0, rows @ (~seen).float() @ columns.T == 0
    partly = some & ~full
    seen, tile_of = seen.to(device), tile_of.to(device)

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[None].to(device, torch.int32)
        return blocks.sum(-1).int(), blocks.argsort(dim=-1, descending=True, stable=True).int()

    def visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return seen[head, tile_of[query], tile_of[key]]

    return BlockMask.from_kv_blocks(
        *listed(partly),
        *listed(full),
        BLOCK_SIZE=block,
        mask_mod=visible if partly.any() else None,
        seq_lengths=(tiling.tokens, tiling.tokens),
    )


def _compiled_flex(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, options: dict) -> Run:
    # Past its limit of recompilations torch would run it uncompiled; with `fullgraph` it raises.
    compiled: Callable[..., Tensor] = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    call = partial(compiled, *_heads_first(q, k, v), block_mask=mask, kernel_options=options)
    call()
    return lambda: call().transpose(1, 2)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2).contiguous() for x in tensors]
