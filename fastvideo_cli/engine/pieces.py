"""A replica's ranks share the VAE's work: each takes every nth region, and the first rank gets all the pieces."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fastvideo_cli.engine.onednn import onednn_convolutions
from fastvideo_cli.messages import EXIT_FAILURE, Failure, explain, is_out_of_memory
from fastvideo_cli.models.decoding import Region
from fastvideo_cli.parallel.exchange import start_exchange
from fastvideo_cli.parallel.mesh import Group, Mesh

T = TypeVar("T")


class RankOutOfMemory(Failure):
    """One of the replica's ranks has run out of memory, and all of them raise this."""


def own_regions(regions: Sequence[Region], mesh: Mesh) -> Sequence[Region]:
    return regions[mesh.replica.rank :: mesh.replica.size]


def run_vae(work: Callable[[], T], mesh: Mesh, heading: str) -> T:
    """Run each rank's `work`. If any fails, all raise the first error, whose text then begins with `heading`."""
    failure = None
    try:
        with onednn_convolutions(mesh.device):
            result = work()
    except Exception as error:  # only its text is kept, since its traceback holds tensors that a retry needs freed
        kind = RankOutOfMemory if is_out_of_memory(error) else Failure
        failure = kind(f"{heading}\n{explain(error).text}", EXIT_FAILURE)
    failures = [failure for failure in mesh.replica.all_gather_object(failure) if failure]
    if failures:
        raise min(failures, key=lambda failure: isinstance(failure, RankOutOfMemory))
    return result


def gather_pieces(own: Sequence[Tensor], mesh: Mesh) -> list[Tensor]:
    """Return every rank's pieces on the first rank's device, in the order of their regions. The others get none."""
    ranks = mesh.replica
    if ranks.size == 1:
        return list(own)
    layouts_by_rank = ranks.all_gather_object([(piece.shape, piece.dtype) for piece in own])
    sizes_by_rank = [[shape.numel() * dtype.itemsize for shape, dtype in layouts] for layouts in layouts_by_rank]
    nothing = torch.empty(0, dtype=torch.uint8, device=mesh.device)
    own_bytes = torch.cat([nothing, *(piece.flatten().view(torch.uint8) for piece in own)])
    bytes_by_rank = _gather_in_replica(own_bytes, [sum(sizes) for sizes in sizes_by_rank], mesh)

    pieces = {}
    for rank, data in enumerate(bytes_by_rank):
        parts = data.split(sizes_by_rank[rank]) if sizes_by_rank[rank] else ()
        for turn, (part, (shape, dtype)) in enumerate(zip(parts, layouts_by_rank[rank])):
            pieces[turn * ranks.size + rank] = part.view(dtype).view(shape)
    return [pieces[number] for number in sorted(pieces)]


def _gather_in_replica(data: Tensor, sizes: list[int], mesh: Mesh) -> Sequence[Tensor]:
    """Gather within each guidance branch's ranks and then across the branches, since no device group spans both."""
    width = mesh.sequence.size
    sizes_by_branch = [sizes[start : start + width] for start in range(0, len(sizes), width)]
    data = _gather(data, sizes_by_branch[mesh.cfg.rank], mesh.sequence)
    if mesh.sequence.rank == 0:
        data = _gather(data, [sum(branch) for branch in sizes_by_branch], mesh.cfg)
    return data.split(sizes) if mesh.replica.rank == 0 else ()


def _gather(data: Tensor, sizes: list[int], group: Group) -> Tensor:
    if group.size == 1:
        return data
    outgoing = [data] + [data[:0]] * (group.size - 1)
    incoming_sizes = sizes if group.rank == 0 else [0] * group.size
    return start_exchange(outgoing, 0, incoming_sizes, group.process_group)()
