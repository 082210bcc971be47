"""Measure this machine's profile."""

import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.exchange import all_gather
from fastvideo_cli.planning.profile import Efficiencies, Link, Profile, Rates
from tile_attn.backends import attend, choose_backend
from tile_attn.geometry import Tiling
from tile_attn.plan import Plan

BUDGET = 2.5  # seconds for each figure
Launch = Callable[[Callable[[], int], int, str], int]


def _typical(work: Callable[[], object], device: torch.device, budget: float = BUDGET) -> float:
    """The median of as many runs as the budget allows, after one to warm up."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < budget:
        start = time.perf_counter()
        work()
        devices.synchronize(device)
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[len(times[1:]) // 2]


def _matmul_rate(dtype: torch.dtype, device: torch.device) -> float:
    """The size grows until a product is long enough to time, since an emulated type can be very slow."""
    for size in (128, 256, 512, 1024, 2048, 4096, 8192):
        x, weight = (torch.randn(rows, size, device=device, dtype=dtype) for rows in (4 * size, size))
        if _typical(partial(F.linear, x, weight), device, 0) > 0.03:
            break
    return 8 * size**3 / _typical(partial(F.linear, x, weight), device)


def _attention_rate(window: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> float:
    gpu = device.type == "cuda"
    plan = Plan(Tiling((18, 48, 48) if gpu else (6, 24, 40), (6, 8, 8)), (window,) * (16 if gpu else 2))
    q, k, v = torch.randn(3, 1, plan.tiling.tokens, len(plan.windows), 128, device=device, dtype=dtype)
    backend = choose_backend("auto", device, dtype, 128)
    return 4 * 128 * plan.pairs / _typical(lambda: attend(q, k, v, plan, backend), device)


def _time_link(result: Path, name: str) -> int:
    device, times = devices.claim_device(name), []
    for size in (1, 32 << 20):
        x = torch.zeros(size, dtype=torch.uint8, device=device)
        rounds = []
        for _ in range(9):  # a fixed count, since both ranks must agree
            start = time.perf_counter()
            all_gather(x, 0, [size] * 2, None)
            devices.synchronize(device)
            rounds.append(time.perf_counter() - start)
        times.append(sorted(rounds)[4])
    if dist.get_rank() == 0:
        result.write_text(json.dumps({"bandwidth": size / times[1], "latency": times[0]}))
    return 0


@torch.no_grad()
def calibrate(name: str, launch: Launch) -> Profile:
    """Rates are as measured, so the efficiencies only set attention and convolutions against matrix products."""
    device = devices.claim_device(name)
    gpu = device.type == "cuda"
    usual = "bf16" if gpu else "fp32"
    dtype = devices.DTYPES[usual]
    rates = {precision: _matmul_rate(kind, device) for precision, kind in devices.DTYPES.items()}

    x = torch.randn(1 << (28 if gpu else 23), device=device)
    scale, tiny = torch.randn(1024, device=device), torch.randn(8, device=device)
    # What a block does between its products: scale, add, normalise and activate, each into new memory.
    rows = x.view(-1, 1024)
    traffic = (
        9 * x.nbytes / _typical(lambda: F.gelu(F.layer_norm(rows * scale + rows, (1024,)), approximate="tanh"), device)
    )
    operation = _typical(lambda: [tiny + 1 for _ in range(1000)], device, 0.2) / 1000
    pixels, kernel = (
        torch.randn(1, 96, 4, *[512 if gpu else 96] * 2, device=device),
        torch.randn(96, 96, 3, 3, 3, device=device),
    )
    convolution = (
        2 * F.conv3d(pixels, kernel).numel() * kernel[0].numel() / _typical(lambda: F.conv3d(pixels, kernel), device)
    )
    host = torch.empty(64 << 20, dtype=torch.uint8, pin_memory=gpu)
    host_bandwidth = host.nbytes / _typical(lambda: host.to(device, copy=True), device, 0.5)
    pageable = torch.ones(16, len(host), dtype=torch.uint8)  # more than a cache holds
    host_copy_bandwidth = pageable.nbytes / _typical(lambda: [host.copy_(chunk) for chunk in pageable], device, 0.5)
    dense, sparse = (_attention_rate(window, dtype, device) / rates[usual] for window in ((99, 99, 99), (3, 3, 3)))

    link, measured = (
        Link(bandwidth=host_bandwidth, latency=2e-5),
        not gpu or devices.gpu_count() > (device.index or 0) + 1,
    )
    if measured:
        with tempfile.TemporaryDirectory() as folder:
            launch(partial(_time_link, Path(folder, "link.json"), name), 2, name)
            link = Link.model_validate_json(Path(folder, "link.json").read_bytes())
    return Profile(
        name=devices.device_name(device),
        cpu=not gpu,
        memory_bytes=devices.total_memory(name),
        memory_bandwidth=traffic,
        rates=Rates(**rates),
        gpus_per_node=devices.gpu_count() if gpu else 4096,
        link=link,
        network=Link(bandwidth=12.5e9, latency=5e-5),
        host_bandwidth=host_bandwidth,
        host_copy_bandwidth=host_copy_bandwidth,
        operation_seconds=operation,
        efficiencies=Efficiencies(
            matmul=1,
            convolution=convolution / rates["fp32"],
            attention=dense,
            sparse_attention=sparse,
            memory=1,
            link=1,
        ),
        sources={
            "all": f"Measured by `fastvideo calibrate` with torch {torch.__version__}, but for the following.",
            "network": "Assumed: 100 Gbit/s per device.",
        }
        | ({} if measured else {"link": "Assumed: the same as from the host, since there is one GPU."}),
    )
