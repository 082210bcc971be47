"""`fastvideo bench`."""

import json
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

from fastvideo_cli.cli.console import print_table
from fastvideo_cli.cli.flags import AsJson, Configs, command
from fastvideo_cli.messages import InputError, gigabytes, times
from fastvideo_cli.settings.overrides import LAYOUT, Overrides, fixed_window, read_value
from fastvideo_cli.settings.sources import gather

app = typer.Typer(help="Measure this machine.", no_args_is_help=True, rich_markup_mode=None)
Repeats = Annotated[int, typer.Option(min=1, metavar="N", help="Timed runs; the fastest counts.")]
SIZE = ("model_path", "height", "width", "num_frames", "device", "dtype")
SPARSITY = ("attention", "window", "tile", "mask_strategy_file_path", "attention_backend", "attention_precision")
SPEED_UPS = ("weight_dtype", "linear_precision", "compile")
STEP = (*SIZE, *SPARSITY, *LAYOUT[:-1], "guidance_scale", "shard_weights", "kv_exchange", *SPEED_UPS)


@app.command()
@command((*SIZE, "window", "tile", "mask_strategy_file_path"))
def attention(
    flags: Overrides,
    config: Configs = None,
    grid: Annotated[str | None, typer.Option(metavar="T,H,W", help="Tokens, in place of a model and a size.")] = None,
    heads: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: the model's, or 24.")] = None,
    head_dim: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: the model's, or 128.")] = None,
    backend: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Time only these beside dense.")] = None,
    precision: Annotated[list[str] | None, typer.Option(metavar="exact|int8|fp8", help="Repeatable.")] = None,
    repeats: Repeats = 3,
    as_json: AsJson = False,
) -> None:
    """Time every attention backend beside its peers, on one mask. A strategy file gives its middle row."""
    overrides = fixed_window(gather(config or (), flags))
    if bool(grid) == ("model_path" in overrides) or (grid and overrides.keys() & {"height", "width", "num_frames"}):
        raise InputError(
            "Give either --grid, like 30,48,80, or a model and its size, like --config wan2.1-t2v-14b-sta."
        )

    from fastvideo_cli.bench.attention import bench_attention
    from fastvideo_cli.bench.problem import attention_problem
    from fastvideo_cli.parallel import devices

    problem = attention_problem(overrides, read_value("tile", grid, "--grid") if grid else None, heads, head_dim)
    tiling, windows, head_dim, dtype, device = problem
    try:
        rows = bench_attention(*problem, backends=backend or (), precisions=precision or ("exact",), repeats=repeats)
    except ValueError as error:
        raise InputError(str(error)) from None
    density = sum(map(tiling.density, windows)) / len(windows)
    about: dict[str, Any] = {
        "device": devices.device_name(device),
        "dtype": str(dtype),
        "grid": tiling.grid,
        "tile": tiling.tile_size,
    }
    about |= {"windows": list(map(tiling.clip, windows)), "head_dim": head_dim, "density": density}
    if as_json:
        print(json.dumps(about | {"rows": list(map(asdict, rows))}, indent=2))
        return
    print(f"{about['device']}, {dtype}, grid {times(*tiling.grid)}, {len(windows)} heads of {head_dim}")
    print(f"The mask's density is {density:.3f}.")
    table = [("", "ms", "TFLOP/s", "speed-up", "of ideal", "error", "cosine", "MB")]
    for row in (row for row in rows if row.seconds):
        figures = (
            1e3 * (row.seconds or 0),
            row.tflops,
            row.speedup,
            row.share_of_ideal,
            row.error,
            row.cosine,
            (row.peak_memory or 0) / 1e6,
        )
        formats = (".2f", ".3g", ".2f", ".0%", ".1e", ".5f", ".0f")
        table.append((row.name, *("" if x is None else format(x, spec) for x, spec in zip(figures, formats))))  # type: ignore[arg-type]
    print_table(table)
    for row in (row for row in rows if row.skipped):
        print(f"Not run: {row.name}: {row.skipped}")


@app.command()
@command(STEP)
def step(
    flags: Overrides,
    config: Configs = None,
    layers: Annotated[int | None, typer.Option(min=1, metavar="N", help="Fewer blocks than the model has.")] = None,
    stock: Annotated[bool, typer.Option(help="Also time stock diffusers, dense, on one device.")] = True,
    repeats: Repeats = 3,
    as_json: AsJson = False,
) -> None:
    """Time a denoising step on random weights, past any dense steps, and say where the time goes."""
    overrides = fixed_window(gather(config or (), flags))

    from fastvideo_cli.bench.problem import step_problem
    from fastvideo_cli.cli.ranks import on_ranks

    family, job = step_problem(overrides, layers, repeats)
    raise typer.Exit(
        on_ranks(partial(_time_step, family, job, stock, as_json), job.settings.num_gpus, job.settings.device)
    )


def _time_step(family: Any, job: Any, stock: bool, as_json: bool) -> int:
    from fastvideo_cli.bench.step import time_ours, time_stock
    from fastvideo_cli.parallel import devices
    from fastvideo_cli.parallel.mesh import init_mesh

    settings = job.settings
    mesh = init_mesh(devices.claim_device(settings.device), settings)
    result = time_ours(family, job, mesh)
    theirs = mesh.replica.run_on_rank0(lambda: time_stock(family, job, mesh.device) if stock else None)
    result |= {"stock_seconds": theirs and theirs.seconds, "stock_split": theirs and theirs.split}
    result |= {"device": devices.device_name(mesh.device), "layers": family.layers, "grid": family.grid(settings)}
    result |= {"dtype": settings.dtype, "layout": settings.model_dump(include=set(LAYOUT))}
    if mesh.replica.rank == 0:
        print(json.dumps(result, indent=2) if as_json else _describe_step(result), flush=True)
    return 0


def _describe_step(result: dict[str, Any]) -> str:
    seconds = result["seconds"]
    lines = [
        f"{result['layout']['num_gpus']} × {result['device']}, {result['dtype']}, {result['layers']} layers, "
        f"grid {times(*result['grid'])}, {result['backend']} at density {result['density']:.3f}",
        f"step       {seconds:8.3f} s",
        *_describe_split(result["split"], seconds),
    ]
    if result["bytes_received"]:
        lines.append(
            f"A rank receives {gigabytes(result['bytes_received'])} and waits {result['waiting_seconds']:.3f} s."
        )
    if stock := result["stock_seconds"]:
        lines.append(f"diffusers  {stock:8.3f} s  ({stock / seconds:.2f} × ours)")
        lines += _describe_split(result["stock_split"], stock)
    return "\n".join(lines)


def _describe_split(split: dict[str, float], seconds: float) -> list[str]:
    return [f"  {name:9}{part:8.3f} s  {part / seconds:4.0%}" for name, part in split.items()]
