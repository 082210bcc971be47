"""The package SageAttention: dense attention with q and k in int8."""

from collections.abc import Callable

from torch import Tensor

from .dense import Result
from .optional import Unusable, optional_module

HEAD_DIMS = (64, 128)


def kernel() -> Callable[..., Tensor]:
    if package := optional_module("sageattention"):
        return package.sageattn
    raise Unusable("sageattention is not installed")


def attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool) -> Result:
    """A `Dense` kernel that gives no log-sum-exp."""
    # Version 1 subtracts the keys' mean in place.
    return kernel()(q, k.clone(), v, tensor_layout="NHD"), None
