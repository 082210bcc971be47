"""`fastvideo doctor`."""

import platform
from functools import partial
from importlib.metadata import PackageNotFoundError, version

import typer

from fastvideo_cli.cli.flags import command
from fastvideo_cli.messages import InputError, RunError, gigabytes, is_first_rank
from fastvideo_cli.settings.overrides import Overrides

OPTIONAL = ("triton", "flash-attn", "flash-attn-3", "flash-attn-4", "st-attn", "fastvideo-kernel", "sageattention")


@command(("num_gpus", "device", "dtype"))
def doctor(flags: Overrides) -> None:
    """Check this machine: devices, versions, attention backends and an exchange between ranks."""
    import torch

    from fastvideo_cli.cli.ranks import on_ranks
    from fastvideo_cli.jobs.resolve import resolve_machine
    from fastvideo_cli.outputs.record import versions
    from fastvideo_cli.parallel import devices
    from fastvideo_cli.parallel.layout import local_ranks

    overrides = resolve_machine({"model_path": ""} | flags)
    if is_first_rank():
        print(
            f"System: {platform.platform()}, {torch.get_num_threads()} threads, {gigabytes(devices.host_memory())} free"
        )
        print("Versions: " + ", ".join(f"{name} {number}" for name, number in versions().items()))
        print("Optional: " + ", ".join(f"{name} {_version(name)}" for name in OPTIONAL))
        print(*devices.describe_gpus(), sep="\n", flush=True)
    try:
        devices.check_device(overrides["device"], local_ranks(overrides["num_gpus"]))
    except InputError as error:
        print(f"Problem: {error}")
        raise typer.Exit(2) from None
    raise typer.Exit(on_ranks(partial(_examine, overrides), overrides["num_gpus"], overrides["device"]))


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "absent"


def _examine(overrides: Overrides) -> int:
    import torch

    from fastvideo_cli.parallel import all_to_all_4D, devices
    from fastvideo_cli.parallel.mesh import init_world
    from tile_attn.backends import backend_status, choose_backend

    device, dtype = devices.claim_device(overrides["device"]), devices.DTYPES[overrides["dtype"]]
    ranks = init_world(device)
    lines = []
    for head_dim in (64, 128) if ranks.rank == 0 else ():
        chosen = choose_backend("auto", device, dtype, head_dim)
        lines.append(f"Backends on {device}, {overrides['dtype']}, head size {head_dim} (auto takes {chosen}):")
        for name, obstacle in backend_status(device, dtype, head_dim).items():
            lines.append(f"  {name:10} {f'not usable: {obstacle}' if obstacle else 'usable, self-check passed'}")
    if ranks.rank == 0:
        print(*lines, sep="\n", flush=True)
    if ranks.size > 1:
        ranks.all_gather_object(None)
        whole = torch.arange(1001 * 7 * 8, device=device).view(1, 1001, 7, 8).float()
        arrived = all_to_all_4D(whole.tensor_split(ranks.size, 1)[ranks.rank])
        if not all(ranks.all_gather_object(torch.equal(arrived, whole.tensor_split(ranks.size, 2)[ranks.rank]))):
            raise RunError("The exchange between ranks delivered wrong values.")
    if ranks.rank == 0:
        passed = f"passed on {ranks.size} ranks over {devices.collective_backend(device)}"
        print(f"Exchange: {passed if ranks.size > 1 else 'not tried; pass --num-gpus 2 or more'}", flush=True)
    return 0
