"""One entry to every kernel, and the choice between them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Literal, overload

import torch
from torch import Tensor

from . import correction, dense, flash, flash_sparse, in_torch, masked, portable, sage, st_attn, trials
from .limits import Use, capability, refusal, unmet_limit
from .optional import Broken, Unusable, notice
from .plan import Plan
from .precision import check_precision
from .quantise import mean_key
from .self_check import Trial, judge, self_check_plans
from .trials import Work
from .triton_backend.configs import SMALL_TILE, config_for, for_small_tiles
from .tuning import fastest

BACKENDS = ("reference", "sdpa", "triton", "flash", "st-attn", "sage")
SPARSE_ONLY = ("triton", "st-attn")  # they leave exact dense layers to a dense kernel
WITHOUT_LSE = ("st-attn", "sage")
INTERPRETED_AS = (9, 0)  # the GPU whose settings Triton's interpreter takes


def choose_backend(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    precision: str = "exact",
    work: Work = trials.SPARSE_WORK,
) -> str:
    """Resolve "auto", or check a named backend. On a GPU this checks and times kernels, so call it before loading.

    `work` is the calls of a typical layer, on which the backends are timed.
    """
    if name not in ("auto", *BACKENDS):
        raise ValueError(f"Unknown attention backend {name!r}. Choose from: auto, {', '.join(BACKENDS)}.")
    check_precision(precision)
    use = Use(torch.device(device), dtype, head_dim, precision)
    exact_and_dense = precision == "exact" and all(plan.dense for plan in work)
    if name == "auto":
        name = dense_backend(use) if exact_and_dense else _auto(use, work)
    else:
        # A kernel that the run will not use is not launched: a bad memory access would ruin the CUDA context.
        unused = exact_and_dense and name in SPARSE_ONLY
        obstacle = unmet_limit(name, use) if unused else _obstacle(name, use)
        if obstacle:
            raise refusal(name, obstacle) from obstacle
    if name in SPARSE_ONLY and precision == "exact":
        dense_backend(use)  # checked and timed now, rather than at the first dense layer
    return name


def check_plan(backend: str, plan: Plan) -> None:
    """Raise ValueError if `backend` cannot run `plan`."""
    if backend == "st-attn" and not plan.dense:
        try:
            st_attn.check(plan)
        except Unusable as obstacle:
            raise refusal(backend, obstacle) from obstacle


def backend_status(device: torch.device, dtype: torch.dtype, head_dim: int) -> dict[str, str | None]:
    """For each backend, why it cannot run here, or None if it can and has passed its self-check."""
    status = {}
    for name in BACKENDS:
        precision = "int8" if name == "sage" else "exact"
        use = Use(torch.device(device), dtype, head_dim, precision)
        obstacle = _obstacle(name, use) or _failed_check(name, use)
        status[name] = str(obstacle) if obstacle else None
    return status


@overload
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    backend: str,
    *,
    return_lse: Literal[False] = False,
    precision: str = "exact",
    key_mean: Tensor | None = None,
) -> Tensor: ...


@overload
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    backend: str,
    *,
    return_lse: Literal[True],
    precision: str = "exact",
    key_mean: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...


@overload
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    backend: str,
    *,
    return_lse: bool,
    precision: str = "exact",
    key_mean: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]: ...


@torch.no_grad()
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    backend: str,
    *,
    return_lse: bool = False,
    precision: str = "exact",
    key_mean: Tensor | None = None,
) -> Tensor | dense.Result:
    """Attention on [B, S, H, D], by a backend that `choose_backend` returned.

    Returns the output or, with `return_lse`, also the log-sum-exp [B, S, H] in fp32. The 8-bit precisions subtract
    `key_mean` [B, 1, H, D] from the keys, their own mean by default, and the log-sum-exp is of the scores after that.
    """
    _check_shapes(q, k, v, plan)
    use = Use(q.device, q.dtype, q.shape[-1], precision)
    if plan.mask and q.numel():
        if precision != "exact" and key_mean is None:
            key_mean = mean_key(k, plan)
        kernel = partial(_run_kernel, backend=backend, use=use, return_lse=True)
        out, lse = masked.attend(q, k, v, plan, key_mean, kernel, _correction(backend, use))
    else:
        out, lse = _run_kernel(q, k, v, plan, backend, use, key_mean, return_lse)
    return (out, lse) if return_lse else out


def _correction(backend: str, use: Use) -> masked.Correct:
    on_gpu_kernel = backend == "triton" or (backend == "flash" and use.device.type != "cpu")
    if not on_gpu_kernel or unmet_limit("triton", use):
        return correction.correct
    from .triton_backend import correction_kernel

    return correction_kernel.correct


def _run_kernel(
    q: Tensor, k: Tensor, v: Tensor, plan: Plan, backend: str, use: Use, key_mean: Tensor | None, return_lse: bool
) -> dense.Result:
    precision = use.precision
    if backend in SPARSE_ONLY and precision == "exact" and plan.dense:
        backend = dense_backend(use)
    if backend == "sage" and not sage.fits(plan):
        backend = _auto(use, work=())
    if backend in WITHOUT_LSE and return_lse:
        raise refusal(backend, Unusable("it returns no log-sum-exp, so it cannot serve ring attention"))

    if q.numel() == 0 or plan.video_keys + plan.longest_text == 0:
        out, lse = portable.nothing_seen(q)
    elif backend == "triton":
        out, lse = _triton(q, k, v, plan, precision, key_mean)
    elif backend == "flash":
        out, lse = _flash(q, k, v, plan, use, return_lse)
    elif backend == "sage":
        out, lse = portable.attend(q, k, v, plan, sage.attend, return_lse)
    elif backend == "st-attn":
        check_plan(backend, plan)
        out, lse = st_attn.attend(q, k, v, plan), None
    else:
        out, lse = in_torch.attend(q, k, v, plan, backend, precision, key_mean, return_lse)
    return out.to(use.dtype), lse


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> None:
    """A GPU kernel would read past the end of a tensor that is smaller than its plan."""
    queries = plan.video_queries + plan.text_queries
    keys = plan.video_keys + plan.longest_text
    heads = len(plan.windows)
    q_fits = q.shape[1:3] == (queries, heads)
    kv_fit = k.shape == v.shape and k.shape[1] >= keys and k.shape[2] == heads
    text_fits = len(plan.text_keys) in (0, len(q))
    if not (q_fits and kv_fit and text_fits):
        raise ValueError(
            f"The plan is for {queries} queries, {keys} keys, {heads} heads and text lengths {plan.text_keys}, "
            f"but q, k and v are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}."
        )


def _triton(q: Tensor, k: Tensor, v: Tensor, plan: Plan, precision: str, key_mean: Tensor | None) -> dense.Result:
    from .triton_backend import launch

    generation = capability(q.device) if q.is_cuda else INTERPRETED_AS
    config = config_for(generation, precision)
    if plan.mask and max(plan.tiling.tile_tokens) <= SMALL_TILE:
        config = for_small_tiles(config)
    if precision != "exact" and key_mean is None:
        key_mean = mean_key(k, plan)
    return launch.attend(q, k, v, plan, config, precision, key_mean)


def _flash(q: Tensor, k: Tensor, v: Tensor, plan: Plan, use: Use, return_lse: bool) -> dense.Result:
    if plan.mask:  # `choose_mask_backend` has checked it
        return flash_sparse.attend(q, k, v, plan, return_lse)
    generation = capability(q.device)
    fits = not plan.dense and flash_sparse.fits(plan, generation)
    if fits and _block_sparse_works(use, flash_sparse.is_padded(plan), return_lse):
        return flash_sparse.attend(q, k, v, plan, return_lse)
    return portable.attend(q, k, v, plan, flash.kernel(generation), return_lse)


@cache
def _auto(use: Use, work: Work) -> str:
    # The interpreter is never fastest, and st-attn fits too few plans to be chosen without seeing them.
    candidates = ("triton", "flash", "sdpa") if use.device.type == "cuda" else ("flash", "sdpa")
    names = usable(candidates, use)
    if use.precision == "exact":
        return _fastest(names, work, use)
    if names[0] == "sdpa":
        notice(f"No {use.precision} attention kernel runs here. Its rounding is imitated, which is slower than exact.")
    return names[0]


@cache
def dense_backend(use: Use) -> str:
    return _fastest(usable(("sdpa", "flash"), use), trials.DENSE_WORK, use)


def _fastest(names: list[str], work: Work, use: Use) -> str:
    # The plans of one layer differ only in their windows, so the widest one's inputs serve all.
    widest = max(work, key=lambda plan: len(plan.windows))

    @cache  # made only if anything is timed
    def inputs() -> tuple[Tensor, ...]:
        return trials.random_inputs(widest, use.head_dim, use.dtype, use.device)

    def run(backend: str) -> None:
        for plan in work:
            q, k, v = (x[:, :, : len(plan.windows)] for x in inputs())
            attend(q, k, v, plan, backend)

    contenders = {name: partial(run, name) for name in names}
    return fastest(f"{use.dtype}, head size {use.head_dim}, {work}", contenders, use.device)


def usable(names: tuple[str, ...], use: Use) -> list[str]:
    obstacles = {name: _obstacle(name, use) for name in names}
    for name, obstacle in obstacles.items():
        if isinstance(obstacle, Broken):
            notice(f"Going on without the attention backend {name}: {obstacle}.")
    return [name for name, obstacle in obstacles.items() if not obstacle]


@cache
def _obstacle(name: str, use: Use) -> Unusable | None:
    if name in ("reference", "sdpa"):
        return None
    return unmet_limit(name, use) or _failed_check(name, use)


@cache
def _failed_check(name: str, use: Use) -> Broken | None:
    def kernel(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> dense.Result:
        if name in WITHOUT_LSE:
            return attend(q, k, v, plan, name, precision=use.precision), None
        return attend(q, k, v, plan, name, precision=use.precision, return_lse=True)

    oracle = "reference" if name == "sdpa" else "sdpa"
    for plan in self_check_plans(name, use):
        if failure := compare(kernel, oracle, plan, use):
            return failure
    return None


@cache
def _block_sparse_works(use: Use, padded: bool, return_lse: bool) -> bool:
    """Each variant is a kernel of its own, which takes seconds to compile. So only those in use are checked."""
    plan = trials.CROWDED if padded else trials.WHOLE_BLOCKS
    kernel = partial(flash_sparse.attend, return_lse=return_lse)
    failure = compare(kernel, "sdpa", plan, use)
    if failure:
        notice(f"Going on without the block-sparse kernel of flash-attn 4: {failure}.")
    return not failure


def compare(kernel: Callable[..., dense.Result], oracle: str, plan: Plan, use: Use) -> Broken | None:
    def trial() -> Trial:
        inputs = trials.random_inputs(plan, use.head_dim, use.dtype, use.device)
        q, k, v = (x.float() for x in inputs)
        wanted = attend(q, k, v, plan, oracle, return_lse=True, precision=use.precision)
        return wanted, partial(kernel, *inputs, plan)

    return judge(trial, oracle, use.precision)
