"""`fastvideo strategy`."""

from pathlib import Path
from typing import Annotated

import typer

from fastvideo_cli.cli.console import print_table
from fastvideo_cli.cli.flags import command
from fastvideo_cli.messages import InputError, times
from fastvideo_cli.settings.overrides import Overrides, read_value


@command(("tile", "overwrite"))
def strategy(
    flags: Overrides,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Ours, or FastVideo's flat form.")],
    grid: Annotated[str | None, typer.Option(metavar="T,H,W", help="Tokens to price it on. Default: its own.")] = None,
    export: Annotated[Path | None, typer.Option(metavar="FILE", help="Write FastVideo's flat form.")] = None,
    png: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw density by step and layer.")] = None,
) -> None:
    """Check a strategy file, and print its density and its commonest windows."""
    from fastvideo_cli.analysis.strategy import Survey, draw
    from fastvideo_cli.attention.strategy import read_strategy, to_flat
    from fastvideo_cli.outputs.files import check_new, write_bytes

    for path in filter(None, (export, png)):
        check_new(path, flags.get("overwrite", False), inputs=[file])
    if "tile" in flags and not grid:
        raise InputError("--tile needs --grid.")
    survey = Survey.of(read_strategy(file), read_value("tile", grid, "--grid"), flags.get("tile"))
    steps, layers, heads = survey.strategy.shape
    print(f"{steps} steps × {layers} layers × {heads} heads, on {times(*survey.tiling.tiles)} tiles")
    sparse = "" if survey.dense_steps == steps else f", and {survey.sparse_density:.3f} after them"
    print(f"{survey.dense_steps} dense steps. Density {survey.density:.3f} over all steps{sparse}.")
    rows = [
        (times(*window), f"{share:.1%}", f"{survey.tiling.density(window):.3f}") for window, share in survey.commonest
    ]
    print_table([("window", "of heads", "density"), *rows])
    if export:
        write_bytes(export, to_flat(survey.strategy).encode())
    if png:
        write_bytes(png, draw(survey))
