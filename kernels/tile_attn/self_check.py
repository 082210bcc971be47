"""What a kernel is checked on before its first use, and what counts as passing."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import dense, trials
from .limits import Use
from .optional import Broken, summary
from .plan import Plan

# The largest relative error that passes: rounding, with room.
TOLERANCE = {"exact": 0.02, "int8": 0.03, "fp8": 0.08, "int8-fp8": 0.08}

Trial = tuple[tuple[Tensor, ...], Callable[[], dense.Result]]
"""A self-check's wanted result, and the call that should give it."""


def self_check_plans(name: str, use: Use) -> tuple[Plan, ...]:
    if name == "st-attn":
        return (trials.ST_ATTN,)
    if name == "sage":
        return (trials.LONG_DENSE,)
    if name == "triton":
        return (trials.CROWDED if use.device.type == "cuda" else trials.RAGGED,)
    return trials.RAGGED, trials.DENSE


def judge(trial: Callable[[], Trial], oracle: str, precision: str) -> Broken | None:
    """The kernel runs twice, since a race shows as a change."""
    try:
        wanted, kernel = trial()
        first = kernel()
        second = kernel()
        errors = [trials.relative_error(got, want) for got, want in zip(first, wanted) if got is not None]
        repeatable = torch.equal(first[0], second[0])
    except Exception as error:  # A missing compiler, a driver that is too old, a changed signature.
        return Broken(f"its self-check fails ({summary(error)})")
    for difference in errors:
        if not difference <= TOLERANCE[precision]:  # NaN fails too
            return Broken(f"its self-check differs from the {oracle} backend by {difference:.2g}")
    if not repeatable:
        return Broken("its self-check gives another result when it is run again")
    return None
