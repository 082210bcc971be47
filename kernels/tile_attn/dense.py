"""Dense attention on [B, S, H, D], the building block of the portable kernel."""

from collections.abc import Callable
from typing import Protocol

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from .quantise import round_probabilities

Result = tuple[Tensor, Tensor | None]
"""The output [B, S, H, D] and, if it was asked for, the log-sum-exp [B, S, H]."""

Dense = Callable[[Tensor, Tensor, Tensor, bool], Result]
"""(q, k, v, return_lse), none of them empty."""

SCORES_AT_ONCE = 1 << 24
BIAS_ALIGNMENT = 16  # of its rows, for the memory-efficient kernel


class Biased(Protocol):
    """A `Dense` that can add `bias` [B, H, 1, keys] to the scores."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, return_lse: bool, /, *, bias: Tensor | None) -> Result: ...


def fused(q: Tensor, k: Tensor, v: Tensor, return_lse: bool, bias: Tensor | None = None) -> Result:
    """Torch's own kernels."""
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    # On the meta device the public function would account for an S × S matrix that no real device builds.
    if not return_lse and not q.is_meta:
        return scaled_dot_product_attention(*heads_first, bias).transpose(1, 2), None
    result = _fused_with_lse(*heads_first, bias)
    if result is None:
        return unfused(q, k, v, return_lse, bias=bias)
    out, lse = result[:2]
    # cuDNN adds an axis to its log-sum-exp, and the memory-efficient kernel pads it.
    lse = lse.flatten(2)[:, :, : q.shape[1]]
    return out.transpose(1, 2), lse.transpose(1, 2).float()


def _fused_with_lse(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, ...] | None:
    """The public function drops the log-sum-exp, so call the op under it. None if this device has none."""
    aten = torch.ops.aten
    cuda = torch.backends.cuda
    if q.device.type in ("cpu", "meta"):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias)
    if q.device.type == "cuda" and cuda.is_built() and q.shape[-1] % 8 == 0:
        if bias is not None:
            keys = bias.shape[-1]
            bias = pad(bias, (0, -keys % BIAS_ALIGNMENT))[..., :keys].expand(*q.shape[:3], keys)
        problem = cuda.SDPAParams(q, k, v, bias, 0.0, False, False)  # no dropout, causality or grouped queries
        major, _ = torch.cuda.get_device_capability(q.device)
        if bias is None and major in (9, 10) and cuda.can_use_cudnn_attention(problem):
            return aten._scaled_dot_product_cudnn_attention(q, k, v, attn_bias=None, compute_log_sumexp=True)
        if bias is None and cuda.can_use_flash_attention(problem):
            return aten._scaled_dot_product_flash_attention(q, k, v)
        if cuda.can_use_efficient_attention(problem):
            return aten._scaled_dot_product_efficient_attention(q, k, v, attn_bias=bias, compute_log_sumexp=True)
    return None


def unfused(q: Tensor, k: Tensor, v: Tensor, return_lse: bool, fp8: bool = False, bias: Tensor | None = None) -> Result:
    """Two matrix products, a few queries at a time. With `fp8`, the probabilities are rounded to 8 bits."""
    dtype = q.dtype
    wide = torch.promote_types(dtype, torch.float32)
    q, k, v = (rearrange(x, "b s h d -> b h s d").to(wide).contiguous() for x in (q, k, v))
    scores_per_query = k.shape[:3].numel()
    queries_at_once = max(1, SCORES_AT_ONCE // scores_per_query)
    scale = q.shape[-1] ** -0.5
    outs, lses = [], []
    for queries in q.split(queries_at_once, dim=2):
        scores = queries @ k.mT * scale
        out, lse = weigh(scores if bias is None else scores + bias, v, fp8)
        outs.append(out.to(dtype))
        lses.append(lse.float())
    out = torch.cat(outs, 2).transpose(1, 2)
    if not return_lse:
        return out, None
    return out, torch.cat(lses, 2).transpose(1, 2)


def weigh(scores: Tensor, v: Tensor, fp8: bool) -> tuple[Tensor, Tensor]:
    """softmax(scores) @ v and the log-sum-exp. A row of -inf gives 0 and -inf."""
    peak = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True)
    out = (round_probabilities(weights) if fp8 else weights) @ v
    return out / total.clamp(min=1), (peak + total.log()).squeeze(-1)
