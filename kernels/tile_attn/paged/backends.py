"""One entry to every paged kernel, and the choice between them."""

from functools import cache

import torch
from torch import Tensor

from .. import trials
from ..backends import INTERPRETED_AS, choose_backend, dense_backend, usable
from ..limits import Use, capability, refusal, unmet_limit
from ..optional import Broken, Unusable, notice
from ..triton_backend.configs import paged_config_for
from . import flash_pages, portable, reference, self_check
from .table import PageTable, on_device

WITHOUT_PAGES = ("st-attn", "sage")


def choose_paged_backend(name: str, device: torch.device, dtype: torch.dtype, head_dim: int, page_size: int) -> str:
    """Resolve "auto", or check a named backend. On a GPU this checks and times kernels, so call it before loading.

    "auto" gives the fastest dense kernel, which suits a cache whose filled pages adjoin.
    """
    if name in WITHOUT_PAGES:
        raise refusal(name, Unusable("it takes no paged cache"))
    if name != "triton":
        return choose_backend(name, device, dtype, head_dim, work=trials.DENSE_WORK)
    if obstacle := _triton_obstacle(Use(torch.device(device), dtype, head_dim), page_size):
        raise refusal(name, obstacle) from obstacle
    return name


def best_backend(q: Tensor, key_pages: Tensor, value_pages: Tensor, table: PageTable, causal: bool) -> str:
    """What "auto" means for one call, whose table is known: on a GPU, a kernel that copies no pages."""
    use = Use(q.device, q.dtype, q.shape[-1])
    one_view = _is_one_view(key_pages, value_pages, table)
    if not q.is_cuda or (one_view and not causal):
        return dense_backend(use)
    if usable(("flash",), use) and (one_view or _flash_reads_pages(q, key_pages, value_pages, table, causal)):
        return "flash"
    obstacle = _triton_obstacle(use, table.page_size)
    if isinstance(obstacle, Broken):
        notice(f"Going on without the attention backend triton for paged caches: {obstacle}.")
    return dense_backend(use) if obstacle else "triton"


def attend(q: Tensor, key_pages: Tensor, value_pages: Tensor, table: PageTable, causal: bool, backend: str) -> Tensor:
    problem = q, key_pages, value_pages, table, causal
    if backend == "reference":
        return reference.attend(*problem)
    if backend == "sdpa":
        return portable.attend(*problem, portable.torch_kernel)
    if backend == "triton":
        return _triton(*problem)
    if not _is_one_view(key_pages, value_pages, table) and _flash_reads_pages(*problem):
        return flash_pages.attend(*problem)
    return portable.attend(*problem, flash_pages.dense_kernel)


def _is_one_view(key_pages: Tensor, value_pages: Tensor, table: PageTable) -> bool:
    return len(table.pages) == 1 and portable.is_view(key_pages, table, 0) and portable.is_view(value_pages, table, 0)


def _triton(q: Tensor, key_pages: Tensor, value_pages: Tensor, table: PageTable, causal: bool) -> Tensor:
    from ..triton_backend import paged_kernel

    config = paged_config_for(capability(q.device) if q.is_cuda else INTERPRETED_AS)
    return paged_kernel.attend(q, key_pages, value_pages, *on_device(table, q.device), causal, config)


@cache
def _triton_obstacle(use: Use, page_size: int) -> Unusable | None:
    return (
        unmet_limit("triton", use)
        or self_check.failure(_triton, use, page_size, causal=False, with_tail=True)
        or self_check.failure(_triton, use, page_size, causal=True, with_tail=True)
    )


def _flash_reads_pages(q: Tensor, key_pages: Tensor, value_pages: Tensor, table: PageTable, causal: bool) -> bool:
    """Each variant of the paged kernel is checked at its first use. A build may have left paging out."""
    version = flash_pages.version_for(q.device)
    if not flash_pages.fits(version, key_pages, value_pages, table):
        return False
    use = Use(q.device, q.dtype, q.shape[-1])
    failure = self_check.failure(flash_pages.attend, use, table.page_size, causal, flash_pages.masks_tails(version))
    if failure:
        notice(f"Going on without the paged kernel of flash-attn {version}: {failure}.")
    return not failure
