"""Sliding tile and block-sparse attention for any grid, on any device."""

from .api import block_sparse_attention, sliding_tile_attention, tile, untile

__all__ = ["block_sparse_attention", "sliding_tile_attention", "tile", "untile"]
