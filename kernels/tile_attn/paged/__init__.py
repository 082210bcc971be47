"""Attention over a paged key-value cache."""

from .api import paged_attention
from .backends import choose_paged_backend

__all__ = ["choose_paged_backend", "paged_attention"]
