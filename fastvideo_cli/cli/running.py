"""What `fastvideo generate` does once its flags are read: check everything, start the ranks, and make each video."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from fastvideo_cli.attention.position import Clock
from fastvideo_cli.cli.console import say, summarise
from fastvideo_cli.cli.imports import importing
from fastvideo_cli.cli.ranks import on_ranks
from fastvideo_cli.engine.engine import Engine
from fastvideo_cli.jobs import batch
from fastvideo_cli.jobs.backend import backend_for, check_backend
from fastvideo_cli.jobs.model import Model
from fastvideo_cli.jobs.resolve import resolve_machine
from fastvideo_cli.messages import InputError, RunError, explain, notice, warn
from fastvideo_cli.models.checkpoint import Checkpoint, Unreachable, open_checkpoint, shipped_checkpoint
from fastvideo_cli.outputs.record import to_json
from fastvideo_cli.parallel.devices import check_device, claim_device
from fastvideo_cli.parallel.layout import local_ranks
from fastvideo_cli.parallel.mesh import Group, init_mesh, init_world, launched_ranks
from fastvideo_cli.pool.queue import share
from fastvideo_cli.settings.overrides import NOT_SETTINGS, Overrides
from fastvideo_cli.settings.rows import Row, read_rows, stream_rows
from fastvideo_cli.settings.schema import Batch
from fastvideo_cli.weights.files import component_class


def dry_run(overrides: Overrides) -> int:
    overrides = resolve_machine(overrides)
    rows = list(stream_rows()) if overrides.get("jobs") == "-" else read_rows(overrides)
    try:
        checkpoint: Checkpoint | None = open_checkpoint(overrides["model_path"])
    except Unreachable:
        checkpoint = shipped_checkpoint(overrides["model_path"])
        unchecked = "its files, and any existing output" if checkpoint else "the model, its size rules and its defaults"
        notice(f"The Hub cannot be reached for {overrides['model_path']}. Not checked: {unchecked}.")
    if checkpoint is None:
        size = dict(zip(("height", "width"), overrides.get("preset_size", ())))
        print(to_json(size | {name: value for name, value in overrides.items() if name not in NOT_SETTINGS}))
        return 0
    try:
        check_device(overrides["device"], local_ranks(overrides["num_gpus"]))
        runs_here = True
    except InputError as error:
        notice(f"This would not run on this machine. {error}")
        runs_here = False
    model = Model.open(checkpoint, overrides, batch.count_videos(rows, overrides) if runs_here else 1, dry=True)
    checked = batch.check(batch.expand(rows, model), model)
    if model.files and checkpoint.folder and not checkpoint.revision:
        model.weight_specs()
    for job in checked.samples.values() if runs_here else ():
        backend_for(job, model.family, claim_device(overrides["device"]))
    notice(f"{len(checked.pending)} video(s) to make, and {len(checked.finished)} already made.")
    settings = next((job.settings for job in checked.samples.values()), model.settings)
    print(
        to_json(
            settings.model_dump(mode="json")
            | {name: overrides[name] for name in Batch.model_fields if name in overrides}
        )
    )
    return 0


def start(overrides: Overrides) -> int:
    overrides = resolve_machine(overrides)
    check_device(overrides["device"], local_ranks(overrides["num_gpus"]))
    # Under torchrun this is already one of the ranks. Otherwise it is alone so far.
    world = init_world(claim_device(overrides["device"])) if launched_ranks() else Group()
    streamed = overrides.get("jobs") == "-"
    rows = [] if streamed else world.run_on_rank0(lambda: read_rows(overrides))
    videos = batch.count_videos(rows, overrides)
    model = Model.open(open_checkpoint(overrides["model_path"]), overrides, videos)
    model.check_ranks_agree(world)
    checked = None if streamed else world.run_on_rank0(lambda: _check(rows, model))
    if checked and not checked.pending:
        return 0
    model.fetch()
    work = partial(_serve, model, checked, single=videos == 1)
    return on_ranks(work, overrides["num_gpus"], overrides["device"], model.settings.timeout)


def _check(rows: list[Row], model: Model) -> batch.Checked:
    checked = batch.check(batch.expand(rows, model), model)
    if checked.repeated:
        notice(f"{checked.repeated} row(s) repeat an earlier one, and are made once.")
    if checked.finished:
        what = f"{checked.finished[0]} is" if len(checked.finished) == 1 else f"{len(checked.finished)} videos are"
        notice(f"Skipped: {what} already made with these settings. Pass --overwrite to make them again.")
        print(*checked.finished, sep="\n", flush=True)
    if 0 < len(checked.pending) < model.settings.dp_size:
        notice(f"Only {len(checked.pending)} of the {model.settings.dp_size} replicas have a video to make.")
    return checked


def _serve(model: Model, checked: batch.Checked | None, single: bool) -> int:
    settings = model.settings
    mesh = init_mesh(claim_device(settings.device), settings)
    for job in checked.samples.values() if checked else ():
        backend_for(job, model.family, mesh.device)
    if checked is None:
        check_backend(settings, model.family, mesh.device)
    with importing("diffusers"):
        _silence_loading_bars()
        component_class("diffusers", model.family.pipelines[0])  # which brings in the models
    engine, tally = Engine(model, mesh), Counter[int]()
    rows = checked.pending if checked else batch.expand(stream_rows(), model)
    if checked is None and mesh.world.rank == 0:
        say("Ready for rows on standard input.")
    for row in share(rows, mesh):
        try:
            _make(engine, model, row, single)
            tally[0] += 1
        except Exception as error:
            # Ours are raised by all ranks together. After any other, they could be at different collectives.
            if mesh.replica.size > 1 and not isinstance(error, InputError | RunError):
                raise
            failure = explain(error)
            tally[failure.status] += 1
            if mesh.replica.rank == 0:
                say(f"Error: {batch.in_place(row, failure.text)}")
    total = sum(mesh.world.all_gather_object(Counter() if mesh.replica.rank else tally), Counter[int]())
    if mesh.world.rank == 0 and not single:
        say(f"{total[0]} video(s) done, {total.total() - total[0]} failed.")
    return 0 if total.keys() <= {0} else 2 if total.keys() <= {0, 2} else 1


def _make(engine: Engine, model: Model, row: Row, single: bool) -> None:
    if row.error:
        raise InputError(row.error)
    mesh = engine.mesh
    job = mesh.replica.run_on_rank0(lambda: model.job(row.overrides))
    with _progress(engine.denoiser.path.clock, job.settings.num_inference_steps, mesh.world.rank == 0, single):
        video, record = engine.make(job)
    if mesh.replica.rank:
        return
    if record is None:
        warn(f"Skipped: {video} is already made with these settings.")
    elif single:
        summarise(record)
    print(f"{video}\n", end="", flush=True)  # in one write, since replicas share the stream


def _silence_loading_bars() -> None:
    import diffusers
    import transformers

    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()


@contextmanager
def _progress(clock: Clock, steps: int, shown: bool, stays: bool) -> Iterator[None]:
    console = Console(stderr=True, quiet=not shown)
    columns = ("Denoising", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    hidden = not (shown and (stays or console.is_terminal))
    options = {"redirect_stdout": False, "redirect_stderr": not hidden, "transient": not stays, "disable": hidden}
    with Progress(*columns, console=console, refresh_per_second=2, **options) as bar:  # type: ignore[arg-type]
        clock.on_step.append(partial(bar.advance, bar.add_task("", total=steps)))
        try:
            yield
        finally:
            clock.on_step.pop()
