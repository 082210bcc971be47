"""The exchanges of a linear-attention model: a summed state, and one frame with each neighbour."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastvideo_cli.parallel.exchange import Handle, start_exchange
from fastvideo_cli.parallel.mesh import Group


def start_others(x: Tensor, axis: Group) -> Handle:
    """Every other rank's `x`, stacked."""
    sizes = [int(rank != axis.rank) for rank in range(axis.size)]
    return start_exchange([x[None][:size] for size in sizes], 0, sizes, axis.process_group)


def with_neighbours(x: Tensor, frames: Sequence[int], axis: Group) -> Tensor:
    """`[B, C, T, ...]` between the frames before and after it, which are zero at the video's ends."""
    sizes = [int(abs(rank - axis.rank) == 1 and frames[rank] > 0 < frames[axis.rank]) for rank in range(axis.size)]
    pieces = [(x[:, :, :1] if rank < axis.rank else x[:, :, -1:])[:, :, :size] for rank, size in enumerate(sizes)]
    edges = start_exchange(pieces, 2, sizes, axis.process_group)().tensor_split([sum(sizes[: axis.rank])], dim=2)
    previous, following = (edge if edge.numel() else torch.zeros_like(x[:, :, :1]) for edge in edges)
    return torch.cat([previous, x, following], dim=2)
