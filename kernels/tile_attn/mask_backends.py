"""Which backend runs tile masks. It is chosen by rule, since a mask is not known before its call."""

from functools import cache

import torch
from torch import Tensor

from . import flash_sparse, trials
from .backends import attend, choose_backend, compare, dense_backend, usable
from .dense import Result
from .geometry import Tiling
from .limits import Use, capability, refusal
from .optional import Broken, Unusable, notice
from .plan import Plan
from .precision import check_precision
from .triton_backend.configs import SMALL_TILE


@cache
def choose_mask_backend(
    name: str, device: torch.device, dtype: torch.dtype, head_dim: int, tiling: Tiling, precision: str = "exact"
) -> str:
    """As `choose_backend`, for masks over `tiling`."""
    check_precision(precision)
    use = Use(device, dtype, head_dim, precision)
    if name == "auto":
        return _auto(use, tiling)
    choose_backend(name, device, dtype, head_dim, precision)
    if obstacle := _obstacle(name, use, tiling):
        raise refusal(name, obstacle) from obstacle
    return name


def _auto(use: Use, tiling: Tiling) -> str:
    if use.device.type == "cuda":
        if use.precision == "exact":
            dense_backend(use)  # checked and timed now, rather than at the first dense layer
        for name in usable(("flash", "triton"), use):
            obstacle = _obstacle(name, use, tiling)
            if obstacle is None:
                return name
            if isinstance(obstacle, Broken):
                notice(f"Going on without the attention backend {name} for tile masks: {obstacle}.")
    if use.precision != "exact":
        notice(f"No {use.precision} attention kernel runs here. Its rounding is imitated, which is slower than exact.")
    return "sdpa"


def _obstacle(name: str, use: Use, tiling: Tiling) -> Unusable | None:
    if name in ("reference", "sdpa"):
        return None
    if name in ("st-attn", "sage"):
        return Unusable("it takes no tile mask")
    whole = Plan(tiling, (tiling.tiles,))
    if name == "flash" and not flash_sparse.fits(whole, capability(use.device)):
        return Unusable(
            "a tile mask needs version 4, a Hopper or Blackwell GPU, and tiles that fill blocks of "
            f"{flash_sparse.KEY_BLOCK} (on data-centre Blackwell, of {flash_sparse.QUERY_BLOCKS[10]})"
        )
    if name == "flash":
        return _failed_check(name, use, trials.CROWDED if flash_sparse.is_padded(whole) else trials.WHOLE_BLOCKS)
    if use.device.type != "cuda":
        return _failed_check(name, use, trials.RAGGED)
    return _failed_check(name, use, trials.SMALL_TILES if max(tiling.tile_tokens) <= SMALL_TILE else trials.CROWDED)


@cache
def _failed_check(name: str, use: Use, plan: Plan) -> Broken | None:
    """On tiles that compile the same kernel as the real ones."""

    def kernel(q: Tensor, k: Tensor, v: Tensor, masked: Plan) -> Result:
        return attend(q, k, v, masked, name, precision=use.precision, return_lse=True)

    return compare(kernel, "sdpa", trials.with_random_mask(plan, use.head_dim, use.device), use)
