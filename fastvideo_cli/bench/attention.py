"""Time every attention backend beside its peers, on one problem and in one run."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from fastvideo_cli.bench.peers import DENSE_PEERS, SPARSE_PEERS, Peer, Run
from fastvideo_cli.parallel import devices
from tile_attn.backends import BACKENDS, attend, check_plan, choose_backend
from tile_attn.geometry import Tiling, Triple
from tile_attn.optional import summary
from tile_attn.plan import Plan, tile_rows
from tile_attn.quantise import PRECISIONS
from tile_attn.trials import random_inputs, relative_error

OURS = tuple(name for name in BACKENDS if name != "sage")  # which is dense, and so one of the peers
NAMES = (*DENSE_PEERS, *SPARSE_PEERS, *OURS)


@dataclass(frozen=True)
class Row:
    """One contender. If it could not run, `skipped` says why and the figures are None."""

    name: str
    seconds: float | None = None
    tflops: float | None = None
    """Counting only the pairs inside the mask."""
    speedup: float | None = None
    """Over the first dense row that ran: cuDNN on a GPU."""
    share_of_ideal: float | None = None
    """The speed-up as a share of 1 / density."""
    error: float | None = None
    """Relative, against the reference in fp32, on three query tiles."""
    cosine: float | None = None
    peak_memory: int | None = None
    """Bytes allocated at the peak of a call, with its output and without its inputs."""
    skipped: str | None = None


@torch.no_grad()
def bench_attention(
    tiling: Tiling,
    windows: Sequence[Triple],
    head_dim: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    backends: Sequence[str] = (),
    precisions: Sequence[str] = ("exact",),
    repeats: int = 3,
) -> list[Row]:
    """`backends` picks from NAMES, beside the dense baseline. By default, everything but the slow reference runs."""
    for given, known in ((backends, NAMES), (precisions, PRECISIONS)):
        if unknown := [name for name in given if name not in known]:
            raise ValueError(f"Cannot time {unknown[0]!r}. Choose from: {', '.join(known)}.")
    if min(repeats, len(windows), head_dim) < 1:
        raise ValueError("The benchmark needs at least one repeat, one head and one channel.")
    sparse = Plan(tiling, tuple(windows))
    dense = Plan(tiling, (tiling.tiles,) * len(windows))
    q, k, v = random_inputs(sparse, head_dim, dtype, device)
    checks = {plan: _checker(q, k, v, plan) for plan in {sparse, dense}}

    rows, runs = {}, {}
    for name, peer in _contenders(backends, precisions, device).items():
        plan = dense if name in DENSE_PEERS else sparse
        try:
            run = peer(q, k, v, plan)
            out, peak = _with_peak_memory(run, device)
        except Exception as error:  # A peer that fails must not cost the others' figures.
            reason = str(error.__cause__ or error) if isinstance(error, ValueError) else summary(error)
            rows[name] = Row(name, skipped=reason)
        else:
            rows[name], runs[name] = checks[plan](Row(name, peak_memory=peak), out), run
            del out

    # Turn by turn, so that a change in the machine's load or clock falls on all alike.
    rounds = [{name: _seconds(run, device) for name, run in runs.items()} for _ in range(repeats)]
    best = {name: min(times[name] for times in rounds) for name in runs}
    baseline = next((best[name] for name in DENSE_PEERS if name in best), None)
    for name, seconds in best.items():
        pairs = (dense if name in DENSE_PEERS else sparse).pairs
        rows[name] = replace(rows[name], seconds=seconds, tflops=4 * pairs * head_dim / seconds / 1e12)
        if baseline:
            speedup = baseline / seconds
            rows[name] = replace(rows[name], speedup=speedup, share_of_ideal=speedup * pairs / dense.pairs)
    return list(rows.values())


def _contenders(chosen: Sequence[str], precisions: Sequence[str], device: torch.device) -> dict[str, Peer]:
    baselines = ("dense-cudnn", "dense-sdpa") if device.type == "cuda" else ("dense-sdpa",)
    names = {*baselines, *chosen} if chosen else set(NAMES) - {"reference"}
    contenders = {name: peer for name, peer in (DENSE_PEERS | SPARSE_PEERS).items() if name in names}
    for precision in precisions:
        for name in (name for name in OURS if name in names):
            if precision == "exact":
                contenders[name] = partial(_ours, name, precision)
            elif name not in ("flash", "st-attn"):
                contenders[f"{name} {precision}"] = partial(_ours, name, precision)
    return contenders


def _ours(backend: str, precision: str, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Run:
    choose_backend(backend, q.device, q.dtype, q.shape[-1], precision)
    check_plan(backend, plan)
    return partial(attend, q, k, v, plan, backend, precision=precision)


def _checker(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Callable[[Row, Tensor], Row]:
    """Compares an output with the reference on the first, a middle and the last tile."""
    spans, tiling = tile_rows(plan.tiling, None), plan.tiling
    tiles = tuple(sorted({0, tiling.number([n // 2 for n in tiling.tiles]), len(spans) - 1}))
    rows = torch.tensor([row for tile in tiles for row in spans[tile]], device=q.device)
    wanted = attend(q[:, rows].float(), k, v, replace(plan, query_tiles=tiles), "reference")

    def check(row: Row, out: Tensor) -> Row:
        got = out[:, rows].double()
        cosine = torch.cosine_similarity(got.flatten(), wanted.double().flatten(), dim=0).item()
        return replace(row, error=relative_error(got, wanted), cosine=cosine)

    return check


def _with_peak_memory(run: Run, device: torch.device) -> tuple[Tensor, int]:
    if device.type == "cuda":
        devices.take_peak_memory(device)
        before = devices.take_peak_memory(device)  # Just after a reset, the peak is what is held now.
        return run(), devices.take_peak_memory(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        out = run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return out, max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def _seconds(run: Run, device: torch.device) -> float:
    devices.synchronize(device)
    start = time.perf_counter()
    run()
    devices.synchronize(device)
    return time.perf_counter() - start
