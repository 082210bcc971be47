"""Flags from the declared settings, and one way of reporting errors."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fastvideo_cli.cli.console import report_failure, route_notices
from fastvideo_cli.messages import Failure, explain, flag
from fastvideo_cli.settings.overrides import read_flags
from fastvideo_cli.settings.schema import GROUPS, REPEATS, Settings, extra, having

Command = Callable[..., None]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Configs = Annotated[
    list[str] | None,
    typer.Option(
        "--config",
        metavar="NAME_OR_FILE",
        help="A preset, a YAML or JSON file, or a video's record. Repeat it; the later one wins. "
        "none turns the model's own preset off.",
        rich_help_panel="Input",
    ),
]


class GroupedHelp(TyperCommand):
    """Plain help with the flags in their groups. Rich's would double the time that `--help` takes."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or "Options", []).append(record)
        for name, records in groups.items():
            with formatter.section(name):
                formatter.write_dl(records)


def _parameter(name: str, panel: str) -> inspect.Parameter:
    """Values arrive as text, and are read by the same code as a file's."""
    field = Settings.model_fields[name]
    switch = field.annotation is bool
    option = typer.Option(
        flag(name),
        metavar=extra(name)["metavar"] or " ",
        help=field.description,
        rich_help_panel=panel,
        show_default=False,
    )
    kind = bool | None if switch else list[str] | None if name in having(REPEATS) else str | None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])


def command(names: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each of the settings in `names`, which reach it as its argument `flags`."""

    def decorate(function: Command) -> Command:
        @wraps(function)
        def run(context: typer.Context, **values: Any) -> None:
            route_notices()
            try:
                if names:
                    values["flags"] = read_flags({name: values.pop(name) for name in names}, context.args)
                function(**values)
            except (typer.Exit, BrokenPipeError):
                raise
            except KeyboardInterrupt:
                report_failure(
                    Failure("Interrupted. Finished steps are kept, and the same command goes on from them.", 130)
                )
                raise typer.Exit(130) from None
            except Exception as error:
                raise typer.Exit(report_failure(explain(error))) from None

        own = [
            p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(function).parameters.values() if p.name != "flags"
        ]
        added = [_parameter(name, group.__name__) for group in GROUPS for name in group.model_fields if name in names]
        first = [p for p in own if p.name == "config"]
        context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
        parameters = [context, *first, *added, *(p for p in own if p not in first)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate
