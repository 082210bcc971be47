"""`fastvideo generate`."""

from typing import Annotated

import typer

from fastvideo_cli.cli.flags import Configs, command
from fastvideo_cli.pool.imports import importing
from fastvideo_cli.settings.overrides import Overrides
from fastvideo_cli.settings.schema import Settings
from fastvideo_cli.settings.sources import merge_configs


@command(Settings.model_fields)
def generate(
    flags: Overrides,
    config: Configs = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the settings and print them as JSON.", rich_help_panel="Output")
    ] = False,
) -> None:
    """Make a video. Try: fastvideo generate --config demo"""
    overrides = merge_configs(config or (), flags)

    with importing("torch"):
        from fastvideo_cli.cli.dry_run import print_dry_run
        from fastvideo_cli.cli.running import make_videos

    if dry_run:
        print_dry_run(overrides)
    else:
        raise typer.Exit(make_videos(overrides))
