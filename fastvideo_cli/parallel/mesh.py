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
NO_TIMEOUT = timedelta(days=365)


@dataclass(frozen=True)
class Group:
    """The ranks that share one kind of work with this rank. Alone, it has no group."""

    process_group: ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, group: ProcessGroup) -> "Group":
        return cls(group, group.rank(), group.size())

    def run_on_rank0(self, work: Callable[[], T], device: torch.device | None = None) -> T:
        """Run `work` on the first rank, and give every rank its result or its error."""
        if self.size == 1:
            return work()
        box: list = [None]
        if self.rank == 0:
            try:
                box = [tree_map_only(torch.Tensor, lambda x: x.cpu(), work())]
            except Exception as error:
                box = [error if isinstance(error, InputError) else explain(error)]
        dist.broadcast_object_list(box, group=self.process_group, group_src=0)
        if isinstance(box[0], Exception):
            raise box[0]
        return tree_map_only(torch.Tensor, lambda x: x.to(device), box[0])

    def gather_object(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and nothing on the others."""
        values = [] if self.rank else [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.process_group, group_dst=0)
        return values

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.process_group)
        return values


@dataclass(frozen=True, eq=False)
class Mesh:
    device: torch.device
    cfg: Group = Group()
    ring: Group = Group()
    ulysses: Group = Group()
    sequence: Group = Group()  # ring × Ulysses
    replica: Group = Group()  # the ranks of this replica, over gloo: for small objects and long waits
    world: Group = Group()  # those of all replicas, likewise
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


def init_world(device: torch.device) -> Group:
    """Every launched rank, over gloo. This starts torch.distributed, unless the caller has."""
    if (launched_ranks() or 1) == 1:
        return Group()
    if device.type == "cuda":
        # Otherwise an exchange can queue behind the attention that should hide it. The variable reaches every
        # group, where `pg_options` would miss the mesh's.
        os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
    if not dist.is_initialized():
        _start_world(device)
    return _control(dist.group.WORLD)


def _start_world(device: torch.device) -> None:
    store, rank, ranks = next(dist.rendezvous("env://", timeout=NO_TIMEOUT))
    store.set_timeout(NO_TIMEOUT)
    store = dist.PrefixStore("fastvideo", store)  # torchrun keeps keys of its own there
    check_addresses(store, rank, ranks)
    backend = devices.collective_backend(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=NO_TIMEOUT)
    atexit.register(_leave)


def _leave() -> None:
    """Not after an uncaught error, since the others may be inside a collective and this would wait for them."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


@cache
def _control(_world: ProcessGroup) -> Group:
    return Group.of(dist.new_group(backend="gloo", timeout=NO_TIMEOUT, group_desc="control"))


def build_mesh(device: torch.device, settings: Parallel, world: Group) -> Mesh:
    """Ulysses is the innermost axis, so that its ranks are neighbours on one node."""
    shape = {
        "replica": settings.dp_size,
        "cfg": 1 + settings.cfg_parallel,
        "ring": settings.ring_degree,
        "ulysses": settings.sp_size // settings.ring_degree,
    }
    kind = "cuda" if devices.collective_backend(device) == "nccl" else "cpu"
    mesh = dist.init_device_mesh(kind, tuple(shape.values()), mesh_dim_names=tuple(shape))
    parts = {name: mesh[name] for name in ("cfg", "ring", "ulysses")} | {
        "sequence": mesh["ring", "ulysses"]._flatten("sequence")
    }
    axes = {name: Group.of(part.get_group()) for name, part in parts.items() if part.size() > 1}
    control = world
    if settings.dp_size > 1:
        size = world.size // settings.dp_size
        control = Group.of(dist.new_subgroups(size, timeout=NO_TIMEOUT, backend="gloo", group_desc="control")[0])
    return Mesh(device, **axes, replica=control, world=world, weights=parts["sequence"])


def init_mesh(device: torch.device, settings: Parallel) -> Mesh:
    require_launcher(settings.num_gpus)
    if settings.num_gpus == 1:
        return Mesh(device)
    mesh = build_mesh(device, settings, init_world(device))
    for group in filter(None, (axis.process_group for axis in (mesh.cfg, mesh.ring, mesh.ulysses, mesh.sequence))):
        # NCCL connects a group at its first use, and takes device memory for it. Do that before any is measured.
        all_sum(torch.zeros(1, device=device), group)
        group.set_timeout(timedelta(seconds=settings.timeout))  # a mesh's groups do not inherit the world's
    return mesh
