"""This rank's place among the others: its device and its groups."""

import atexit
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import DeviceMesh, ProcessGroup
from torch.utils._pytree import tree_map_only

from fastvideo_cli.messages import InputError, explain
from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.addresses import check_addresses
from fastvideo_cli.parallel.exchange import all_sum
from fastvideo_cli.settings.schema import Parallel

T = TypeVar("T")
PATIENT = timedelta(days=365)


@dataclass(frozen=True)
class Axis:
    """The ranks that share one kind of work with this rank. Alone, it has no group."""

    group: ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, group: ProcessGroup) -> "Axis":
        return cls(group, group.rank(), group.size())

    def from_leader(self, work: Callable[[], T], device: torch.device | None = None) -> T:
        """Run `work` on the first rank, and give every rank its result or its error."""
        if self.size == 1:
            return work()
        box: list = [None]
        if self.rank == 0:
            try:
                box = [tree_map_only(torch.Tensor, lambda x: x.cpu(), work())]
            except Exception as error:
                box = [error if isinstance(error, InputError) else explain(error)]
        dist.broadcast_object_list(box, group=self.group, group_src=0)
        if isinstance(box[0], Exception):
            raise box[0]
        return tree_map_only(torch.Tensor, lambda x: x.to(device), box[0])

    def to_leader(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and nothing on the others."""
        values = [] if self.rank else [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values


@dataclass(frozen=True, eq=False)
class Mesh:
    device: torch.device
    guidance: Axis = Axis()
    ring: Axis = Axis()
    ulysses: Axis = Axis()
    sequence: Axis = Axis()  # ring × Ulysses
    control: Axis = Axis()  # the ranks of this replica, over gloo: for small objects and long waits
    everyone: Axis = Axis()  # those of all replicas, likewise
    weights: DeviceMesh | None = None  # the ranks of `sequence`, as FSDP takes them


def launched_ranks() -> int | None:
    """The number of ranks that torchrun or our launcher started, if one did."""
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def require_launcher(ranks: int) -> None:
    if ranks > 1 and launched_ranks() is None:
        raise InputError(
            f"num_gpus is {ranks}, but this is a single process. Start the script with "
            f"`torchrun --nproc-per-node {ranks}`, or use `fastvideo generate --num-gpus {ranks}`."
        )


def world(device: torch.device) -> Axis:
    """Every launched rank, over gloo. This starts torch.distributed, unless the caller has."""
    if (launched_ranks() or 1) == 1:
        return Axis()
    if device.type == "cuda":
        # Otherwise an exchange can queue behind the attention that should hide it. The variable reaches every
        # group, where `pg_options` would miss the mesh's.
        os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
    if not dist.is_initialized():
        _start_world(device)
    return _control(dist.group.WORLD)


def _start_world(device: torch.device) -> None:
    store, rank, ranks = next(dist.rendezvous("env://", timeout=PATIENT))
    store.set_timeout(PATIENT)
    store = dist.PrefixStore("fastvideo", store)  # torchrun keeps keys of its own there
    check_addresses(store, rank, ranks)
    backend = devices.collective_backend(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=PATIENT)
    atexit.register(_leave)


def _leave() -> None:
    """Not after an uncaught error, since the others may be inside a collective and this would wait for them."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


@cache
def _control(_world: ProcessGroup) -> Axis:
    return Axis.of(dist.new_group(backend="gloo", timeout=PATIENT, group_desc="control"))


def divide(device: torch.device, settings: Parallel, everyone: Axis) -> Mesh:
    """Ulysses is the innermost axis, so that its ranks are neighbours on one node."""
    shape = {
        "replica": settings.dp_size,
        "guidance": 1 + settings.cfg_parallel,
        "ring": settings.ring_degree,
        "ulysses": settings.sp_size // settings.ring_degree,
    }
    kind = "cuda" if devices.collective_backend(device) == "nccl" else "cpu"
    mesh = dist.init_device_mesh(kind, tuple(shape.values()), mesh_dim_names=tuple(shape))
    parts = {name: mesh[name] for name in ("guidance", "ring", "ulysses")} | {
        "sequence": mesh["ring", "ulysses"]._flatten("sequence")
    }
    axes = {name: Axis.of(part.get_group()) for name, part in parts.items() if part.size() > 1}
    control = everyone
    if settings.dp_size > 1:
        size = everyone.size // settings.dp_size
        control = Axis.of(dist.new_subgroups(size, timeout=PATIENT, backend="gloo", group_desc="control")[0])
    return Mesh(device, **axes, control=control, everyone=everyone, weights=parts["sequence"])


def join(device: torch.device, settings: Parallel) -> Mesh:
    require_launcher(settings.num_gpus)
    if settings.num_gpus == 1:
        return Mesh(device)
    mesh = divide(device, settings, world(device))
    for group in filter(None, (axis.group for axis in (mesh.guidance, mesh.ring, mesh.ulysses, mesh.sequence))):
        # NCCL connects a group at its first use, and takes device memory for it. Do that before any is measured.
        all_sum(torch.zeros(1, device=device), group)
        group.set_timeout(timedelta(seconds=settings.timeout))  # a mesh's groups do not inherit the world's
    return mesh
