"""Run an operation on shape-only tensors."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")
META = torch.device("meta")
LARGEST_KNOWN = 4096  # values
SMALLEST_TABLE = 1 << 17
# Given only tables, these return one that is left unfilled.
COSTLY_ON_HOST = {aten.clone.default, aten.cat.default, aten.cos.default, aten.sin.default}


@dataclass(frozen=True)
class TensorSpec:
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor) -> "TensorSpec":
        return cls(x.shape, x.stride(), x.dtype)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=META)


# torch works out most meta results in Python, at up to a millisecond each, and a trace repeats few distinct calls.
_known_results: dict[Hashable, TensorSpec | tuple[TensorSpec, ...]] = {}


def tensors_in(value: object) -> list[Tensor]:
    """Of an operation's arguments or results. torch's `tree_leaves` takes several times as long."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [x for item in value for x in tensors_in(item)]
    return []


def storage_id(x: Tensor) -> int:
    return x.untyped_storage()._cdata


def run_on_shapes(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Small tensors such as masks and timesteps keep their values on the CPU, since stock code reads them."""
    if op is aten.scalar_tensor.default and kwargs.get("device") == META:
        return op(*args, **kwargs | {"device": CPU})
    inputs = tensors_in((*args, *kwargs.values()))
    if not any(x.is_meta for x in inputs):
        return _run_on_host(op, args, kwargs, inputs)
    if op is aten._local_scalar_dense.default:
        return True  # all that stock code asks of a large tensor is whether an absent image is all zeros
    if op is aten.index.Tensor:  # a mask's values decide the result's shape
        return op(*args, **kwargs)
    if op is aten._to_copy.default:
        kwargs = kwargs | {"device": META}
    elif any(x.ndim and not x.is_meta for x in inputs):
        args, kwargs = tree_map_only(Tensor, lambda x: x.to(META) if x.ndim else x, (args, kwargs))
    if op.is_view or op._schema.is_mutable:
        return op(*args, **kwargs)
    return _run_once(op, args, kwargs)


def _run_on_host(op: OpOverload, args: tuple, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
    if op in COSTLY_ON_HOST and all(map(_is_table, inputs)):
        shape_args = tree_map_only(Tensor, lambda x: TensorSpec.of(x).empty(), args)
        return torch.empty_like(_run_once(op, shape_args, kwargs), device=CPU)
    result = op(*args, **kwargs)
    small = all(x.ndim <= 2 and x.numel() <= LARGEST_KNOWN for x in tensors_in(result))
    if small and kwargs.get("device") == META:
        return op(*args, **kwargs | {"device": CPU})
    return result


def _is_table(x: Tensor) -> bool:
    """Like RoPE's and attention masks, which grow from small tensors, and whose values nothing reads."""
    return x.numel() >= SMALLEST_TABLE and (x.is_floating_point() or x.dtype == torch.bool)


def _run_once(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
    call = op, _describe(args), _describe(tuple(kwargs.items()))
    if call in _known_results:
        return tree_map_only(TensorSpec, TensorSpec.empty, _known_results[call])
    result = op(*args, **kwargs)
    outputs = tensors_in(result)
    given = set(map(storage_id, tensors_in((*args, *kwargs.values()))))
    if outputs and all(_fills_new_storage(x, given) for x in outputs):
        _known_results[call] = tree_map_only(Tensor, TensorSpec.of, result)
    return result


def _fills_new_storage(x: Tensor, given: set[int]) -> bool:
    return x.is_meta and storage_id(x) not in given and x.untyped_storage().nbytes() == x.nbytes


def _describe(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return TensorSpec.of(value)
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    return type(value), value  # 1 and 1.0 are equal, but give results of different dtypes
