"""flash-attn on a paged cache: its paged kernels where they are safe, and its dense one."""

from importlib import import_module

import torch
from torch import Tensor

from .. import flash
from ..limits import capability
from .table import PageTable, on_device

VERSION_2_PAGE_MULTIPLE = 256


def version_for(device: torch.device) -> int:
    return flash.kernel(capability(device)).version


def masks_tails(version: int) -> bool:
    """Versions 3 and 4 may load the rest of a part-filled page, and a weight of 0 does not hide a NaN there."""
    return version == 2


def fits(version: int, key_pages: Tensor, value_pages: Tensor, table: PageTable) -> bool:
    """Whether the paged kernel takes this call."""
    if key_pages.stride(-1) != 1 or value_pages.stride(-1) != 1 or 0 in table.lengths:
        return False
    if version == 2 and table.page_size % VERSION_2_PAGE_MULTIPLE:
        return False
    return masks_tails(version) or all(length % table.page_size == 0 for length in table.lengths)


def attend(q: Tensor, key_pages: Tensor, value_pages: Tensor, table: PageTable, causal: bool) -> Tensor:
    version = version_for(q.device)
    module = import_module(flash.MODULES[version])
    tensors = q, key_pages, value_pages
    pages, lengths = on_device(table, q.device)
    if version == 2:
        return module.flash_attn_with_kvcache(*tensors, block_table=pages, cache_seqlens=lengths, causal=causal)
    if version == 3:
        return module.flash_attn_with_kvcache(*tensors, page_table=pages, cache_seqlens=lengths, causal=causal)
    out, _ = module.flash_attn_varlen_func(*tensors, page_table=pages, seqused_k=lengths, causal=causal)
    return out


def dense_kernel(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """Every version makes causal queries the last positions."""
    out, _ = flash.kernel(capability(q.device))(q, k, v, False, causal=causal)
    return out
