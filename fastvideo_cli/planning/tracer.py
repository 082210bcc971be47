"""Run real code on shape-only tensors, and price each operation as it goes."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fastvideo_cli.planning.profile import Profile
from fastvideo_cli.planning.shapes import META, run_on_shapes, storage_id, tensors_in
from fastvideo_cli.weights import products  # noqa: F401  It registers `int8_sums`.
from tile_attn.backends import attend
from tile_attn.plan import Plan

aten = torch.ops.aten
KINDS = ("attention", "linear", "exchange", "other")
PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float8_e4m3fn: "fp8", torch.int8: "int8"}


class Cost(dict[str, float]):
    """Seconds by kind, and the counts flops, bytes, collectives and bytes_received."""

    def __missing__(self, name: str) -> float:
        return 0

    def add(self, other: Mapping[str, float], factor: float = 1) -> "Cost":
        self.update({name: self[name] + factor * value for name, value in other.items()})
        return self

    def since(self, earlier: "Cost") -> "Cost":
        return Cost(self).add(earlier, -1)

    @property
    def seconds(self) -> float:
        return sum(self[kind] for kind in KINDS)


def _touched(x: Tensor) -> int:
    """Bytes, counting a broadcast axis once."""
    return torch.Size(size for size, stride in zip(x.shape, x.stride()) if stride).numel() * x.itemsize


def _flop_formula(op: OpOverload) -> Callable[..., int] | None:
    if op is torch.ops.fastvideo.int8_sums.default:
        return lambda x, weight, out_val: 2 * len(x) * weight.numel()
    return flop_registry.get(op._overloadpacket)


class Tracer(TorchDispatchMode):
    """Time passes with each operation. An exchange runs beside them, and costs what is left of it at its wait."""

    def __init__(self, profile: Profile, ranks: int) -> None:
        super().__init__()
        self.profile, self.efficiency = profile, profile.efficiencies
        self.sharers = ranks if profile.cpu else 1
        self.cost, self.live, self.peak = Cost(), 0, 0
        self.traffic = 1.0  # below 1 inside a compiled block
        self._held: set[int] = set()
        self._link_free = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view and args[0].is_meta:  # half of all operations, and free
            return op(*args, **kwargs)
        result = run_on_shapes(op, args, kwargs)
        inputs = tensors_in((*args, *kwargs.values()))
        outputs = [x for x in tensors_in(result) if x.is_meta]
        given = set(map(storage_id, inputs))
        fresh = [x for x in outputs if storage_id(x) not in given]
        for x in fresh:
            self._hold(x)
        if not outputs or not (fresh or op._schema.is_mutable) or "empty" in op.__name__:
            return result
        moved = sum(map(_touched, inputs + outputs))
        if count := _flop_formula(op):
            precision = PRECISIONS.get(inputs[0].dtype, "fp32")  # an 8-bit product's result is wider
            if op is aten.convolution.default:  # cuDNN may use TF32 by default, and matrix products may not
                rate = self.profile.rates.of("tf32" if precision == "fp32" else precision) * self.efficiency.convolution
            else:
                rate = self.profile.rates.of(precision) * self.efficiency.matmul
            self.spend("linear", moved, count(*args, **kwargs, out_val=result), rate)
        else:
            self.spend("other", moved * self.traffic)
        return result

    def _hold(self, x: Tensor) -> None:
        storage = x.untyped_storage()
        if (address := storage._cdata) not in self._held:
            self._held.add(address)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, address, storage.nbytes())

    def _release(self, address: int, size: int) -> None:
        self._held.remove(address)
        self.live -= size

    def spend(self, kind: str, moved: float, flops: float = 0, rate: float = 1) -> None:
        busy = max(flops / rate, moved / (self.profile.memory_bandwidth * self.efficiency.memory)) * self.sharers
        self.cost.add({kind: max(busy, self.profile.operation_seconds), "flops": flops, "bytes": moved})

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, *, precision: str, return_lse: bool = False, **_: Any
    ) -> Any:
        """Stands in for the kernel."""
        rates, efficiency = self.profile.rates, self.efficiency
        share = efficiency.attention if plan.dense else efficiency.sparse_attention
        wide = rates.of(PRECISIONS.get(q.dtype, "fp32")) * share
        narrow = (
            wide if precision == "exact" else max(wide, rates.of(precision) * share * efficiency.eight_bit_attention)
        )
        # int8 narrows the scores' product, and fp8 the values' too.
        rate = narrow if precision == "fp8" else 2 / (1 / narrow + 1 / wide)
        quantised = [
            torch.empty_like(x, dtype=torch.int8) for x in (q, k, v)[: {"int8": 2, "fp8": 3}.get(precision, 0)]
        ]
        for x in quantised:  # one pass for the scales, and one to round
            self.spend("attention", x.numel() * (2 * q.itemsize + 1))
        self.spend("attention", 2 * _touched(q) + 2 * _touched(k), 4 * len(q) * plan.pairs * q.shape[-1], rate)
        if self.profile.cpu:  # the portable kernel's copies take memory, and its efficiency covers their time
            priced, self.cost = self.cost, Cost()
            attend(q, k, v, plan, "sdpa", return_lse=return_lse)
            self.cost = priced
        out = torch.empty(q.shape, dtype=q.dtype, device=META)
        return (out, torch.empty(q.shape[:3], device=META)) if return_lse else out

    def transfer_seconds(self, size: float, group: Any) -> float:
        nodes = {rank // self.profile.gpus_per_node for rank in dist.get_process_group_ranks(group)}
        link = self.profile.link if len(nodes) == 1 else self.profile.network
        return link.latency + size / (link.bandwidth * self.efficiency.link)

    def _exchange(
        self, received: Tensor, sent: Tensor, sizes: list[int], counts: list[int], group: Any, **_: Any
    ) -> Any:
        incoming, outgoing = ((sum(parts) - parts[group.rank()]) * sent.itemsize for parts in (sizes, counts))
        self.cost.add({"collectives": 1, "bytes_received": incoming})
        done = self._link_free = max(self.cost.seconds, self._link_free) + self.transfer_seconds(
            max(incoming, outgoing), group
        )
        return SimpleNamespace(wait=lambda: self.cost.add({"exchange": max(0, done - self.cost.seconds)}), keeps=sent)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for context in (
                torch.no_grad(),
                patch.object(dist, "all_to_all_single", self._exchange),
                _StockAttention(self),
                self,
            ):
                stack.enter_context(context)
            yield


class _StockAttention(TorchFunctionMode):
    """On the meta device, torch would spell cross-attention out with a score matrix that no real device builds."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not F.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        named = dict(zip(("query", "key"), args)) | (kwargs or {})
        q, k, tracer = named["query"], named["key"], self.tracer
        rate = tracer.profile.rates.of(PRECISIONS.get(q.dtype, "fp32")) * tracer.efficiency.attention
        tracer.spend("attention", 2 * _touched(q) + 2 * _touched(k), 4 * q.numel() * k.shape[-2], rate)
        return torch.empty_like(q, device=META)
