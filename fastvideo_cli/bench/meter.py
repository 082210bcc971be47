"""Time the steps of a run, and split its last one by the profiler's operator times."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from fastvideo_cli.parallel import devices

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm", "_addmm_activation")
# What `in_span` marks, by its event's name. That must not be a GPU kernel's too, as "attention" is.
SPANS = {f"span of {kind}": kind for kind in ("attention", "sending", "waiting")}


class StepTime(NamedTuple):
    seconds: float
    split: dict[str, float]  # attention, linear, exchange and rest
    waiting_seconds: float  # of the exchange


def in_span(kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.profiler.record_function(f"span of {kind}"):
            return function(*args, **kwargs)

    return run


def _kind(event: FunctionEvent) -> str | None:
    if event.name in SPANS:
        return SPANS[event.name]
    if event.name.startswith("aten::") and "scaled_dot_product" in event.name:
        return "attention"
    is_product = event.name.removeprefix("aten::") in PRODUCTS or event.name == "fastvideo::int8_sums"
    return "linear" if is_product else None


def _is_outermost(event: FunctionEvent) -> bool:
    parent = event.cpu_parent
    return parent is None or (_kind(parent) is None and _is_outermost(parent))


def operator_seconds(events: list[FunctionEvent], device: torch.device) -> dict[str, float]:
    seconds = dict.fromkeys((*SPANS.values(), "linear"), 0.0)
    for event in events:
        kind = _kind(event)
        if kind is None or not _is_outermost(event):
            continue
        if device.type == "cpu":
            microseconds = event.cpu_time_total
        elif event.name not in SPANS:
            microseconds = event.device_time_total
        else:  # A span is listed for the host and for the device. Only the latter covers Triton's launches.
            microseconds = event.time_range.elapsed_us() if event.device_type == DeviceType.CUDA else 0
        seconds[kind] += microseconds / 1e6
    return seconds


class Meter:
    """Of `steps` steps, the last runs under the profiler, and the fastest of the others is the step's time."""

    def __init__(self, device: torch.device, steps: int) -> None:
        self.device, self.steps = device, steps
        self.times: list[float] = []
        self.received = 0  # bytes, in the last step
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
        self._profile, self._profiling = torch.profiler.profile(acc_events=True), ExitStack()

    def begin(self) -> None:
        if len(self.times) == self.steps - 1:
            self.received = 0
            self._profiling.enter_context(self._profile)
        devices.synchronize(self.device)
        self._start = time.perf_counter()

    def end_step(self) -> None:
        devices.synchronize(self.device)
        self.times.append(time.perf_counter() - self._start)
        self._profiling.close()
        self.begin()

    @contextmanager
    def exchanges(self) -> Iterator[None]:
        real = dist.all_to_all_single

        def counted(
            received: Tensor, sent: Tensor, sizes: list[int], counts: list[int], group: Any, **options: Any
        ) -> Any:
            self.received += (sum(sizes) - sizes[group.rank()]) * received.itemsize
            work = in_span("sending", real)(received, sent, sizes, counts, group, **options)
            return SimpleNamespace(wait=in_span("waiting", work.wait))

        with patch.object(dist, "all_to_all_single", counted):
            yield

    def result(self) -> StepTime:
        """The profiled step gives each part's share."""
        seconds, profiled = min(self.times[:-1]), self.times[-1]
        measured = operator_seconds(self._profile.events() or [], self.device)
        parts = {name: part * seconds / profiled for name, part in measured.items()}
        waiting = parts.pop("waiting")
        parts["exchange"] = parts.pop("sending") + waiting
        return StepTime(seconds, parts | {"rest": seconds - sum(parts.values())}, waiting)
