"""The backends that need only torch, `reference` and `sdpa`. They imitate 8 bits."""

from functools import partial

from torch import Tensor

from . import dense, gathered, portable, reference
from .plan import Plan
from .quantise import mean_key, round_inputs


def attend(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, backend: str, precision: str, key_mean: Tensor | None, return_lse: bool
) -> dense.Result:
    if precision != "exact":
        key_mean = mean_key(k, plan) if key_mean is None else key_mean
        q, k, v = round_inputs(q, k, v, plan, precision, key_mean)
    if backend == "reference":
        return reference.attend(q, k, v, plan, fp8=precision == "fp8")
    kernel = partial(dense.unfused, fp8=True) if precision == "fp8" else dense.fused
    if plan.mask:
        return gathered.attend(q, k, v, plan, kernel)
    return portable.attend(q, k, v, plan, kernel, return_lse)
