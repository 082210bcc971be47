"""What a benchmark measures, from its flags."""

import torch

from fastvideo_cli.attention.strategy import Windows, read_strategy
from fastvideo_cli.bench.step import typical_steps
from fastvideo_cli.jobs.job import Job
from fastvideo_cli.jobs.resolve import DEFAULT_TILE, resolve, resolve_layout, resolve_machine
from fastvideo_cli.messages import InputError
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.layout import local_ranks
from fastvideo_cli.planning.weightless import blank_job, describe, with_layers
from fastvideo_cli.settings.overrides import Overrides
from fastvideo_cli.weights.quantized import check_products
from tile_attn.geometry import Tiling, Triple


def attention_problem(
    overrides: Overrides, grid: Triple | None, heads: int | None, head_dim: int | None
) -> tuple[Tiling, Windows, int, torch.dtype, torch.device]:
    overrides = resolve_machine({"model_path": ""} | overrides)
    devices.check_device(overrides["device"], 1)
    if grid is None:
        family = describe(overrides["model_path"])
        if family.linear_attention:
            raise InputError(f"{family.name} has linear attention, which these backends do not serve.")
        size = {
            name: value
            for name, value in overrides.items()
            if name not in ("attention", "window", "tile", "dense_steps", "mask_strategy_file_path")
        }
        grid, heads, head_dim = family.grid(resolve(size, family)), heads or family.heads, head_dim or family.head_dim
    windows: Windows = (overrides.get("window", (3, 3, 3)),) * (heads or 24)
    if path := overrides.get("mask_strategy_file_path"):
        strategy = read_strategy(path)
        steps, layers, own_heads = strategy.shape
        row = strategy.windows(steps // 2, steps, layers // 2)
        windows = tuple(row[head % own_heads] for head in range(heads or own_heads))
    tiling = Tiling(grid, overrides.get("tile", DEFAULT_TILE))
    return (
        tiling,
        windows,
        head_dim or 128,
        devices.DTYPES[overrides["dtype"]],
        devices.claim_device(overrides["device"]),
    )


def step_problem(overrides: Overrides, layers: int | None, repeats: int) -> tuple[Family, Job]:
    overrides = resolve_machine(overrides)
    devices.check_device(overrides["device"], local_ranks(overrides["num_gpus"]))
    family = describe(overrides["model_path"])
    job = blank_job(resolve_layout(overrides, family), family)
    check_products(job.settings.linear_precision, job.settings.device)
    if layers and layers > family.layers:
        raise InputError(f"--layers is {layers}, and this model has {family.layers}.")
    family = with_layers(family, layers or family.layers)
    return family, typical_steps(job, family.layers, repeats)
