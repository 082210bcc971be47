"""One entry to every paged kernel, and the choice between them."""

import torch
from torch import Tensor

from ..backends import refusal
from ..optional import Unusable
from . import portable, reference
from .table import PageTable


def choose_paged_backend(name: str, device: torch.device, dtype: torch.dtype, head_dim: int, page_size: int) -> str:
    """Resolve "auto", or check a named backend."""
    if name not in ("auto", "reference", "sdpa"):
        raise refusal(name, Unusable("it takes no paged cache"))
    return "sdpa" if name == "auto" else name


def attend(q: Tensor, key_pages: Tensor, value_pages: Tensor, table: PageTable, causal: bool, backend: str) -> Tensor:
    if backend == "reference":
        return reference.attend(q, key_pages, value_pages, table, causal)
    if not causal:
        table = table.in_memory_order()
    return portable.attend(q, key_pages, value_pages, table, causal, portable.torch_kernel)
