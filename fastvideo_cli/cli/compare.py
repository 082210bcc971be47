"""`fastvideo compare`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fastvideo_cli.cli.console import plain, print_table
from fastvideo_cli.cli.flags import AsJson, command
from fastvideo_cli.messages import InputError
from fastvideo_cli.settings.overrides import Overrides


@command(("overwrite",))
def compare(
    flags: Overrides,
    first: Annotated[Path, typer.Argument(metavar="A.mp4")],
    second: Annotated[Path, typer.Argument(metavar="B.mp4")],
    side_by_side: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write both as one mp4.")] = None,
    as_json: AsJson = False,
) -> None:
    """PSNR and SSIM between two videos, and what differs between their records."""
    from fastvideo_cli.analysis.compare import compare_records, measure, write_side_by_side
    from fastvideo_cli.outputs.files import check_new

    if side_by_side and side_by_side.suffix.lower() != ".mp4":
        raise InputError(f"--side-by-side {side_by_side}: the video is an mp4, so end the name in .mp4.")
    if side_by_side:
        check_new(side_by_side, flags.get("overwrite", False), inputs=[first, second])
    quality, differences = measure(first, second), compare_records(first, second)
    if side_by_side:
        write_side_by_side(first, second, side_by_side)
    if as_json:
        print(json.dumps(quality | {"differences": differences}, indent=2))
        return
    for name, unit, spec in (("psnr", " dB", ".2f"), ("ssim", "", ".4f")):
        overall, worst = (
            "infinite" if quality[key] is None else f"{quality[key]:{spec}}{unit}" for key in (name, f"worst_{name}")
        )
        print(
            f"{name.upper()}  {overall} overall, {worst} at the worst frame ({quality[f'worst_{name}_frame']} of "
            f"{quality['frames']})"
        )
    if differences is None:
        print("Settings and times are not compared, since a video has no record.")
    elif differences:
        rows = [
            (name, *(plain(json.dumps(value, ensure_ascii=False))[:60] for value in pair))
            for name, pair in differences.items()
        ]
        print_table([("", "A", "B"), *rows])
