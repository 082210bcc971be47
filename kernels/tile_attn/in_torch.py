"""The backends that need only torch, `reference` and `sdpa`. They imitate 8 bits."""

from functools import partial

from torch import Tensor

from . import dense, gathered, portable, reference
from .plan import Plan
from .precision import PRECISIONS
from .quantise import mean_key, round_inputs


def attend(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, backend: str, precision: str, key_mean: Tensor | None, return_lse: bool
) -> dense.Result:
    formats = PRECISIONS[precision]
    if formats.scores:
        key_mean = mean_key(k, plan) if key_mean is None else key_mean
        q, k, v = round_inputs(q, k, v, plan, formats, key_mean)
    fp8_probabilities = formats.values == "fp8"
    if backend == "reference":
        return reference.attend(q, k, v, plan, fp8=fp8_probabilities)
    kernel = partial(dense.unfused, fp8=True) if fp8_probabilities else dense.fused
    if plan.mask:
        return gathered.attend(q, k, v, plan, kernel)
    return portable.attend(q, k, v, plan, kernel, return_lse)
