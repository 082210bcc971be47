"""What `fastvideo generate` does once its flags are read: check everything, start the ranks, and run the job loop."""

from collections.abc import Iterable
from functools import partial

from fastvideo_cli.cli.console import say
from fastvideo_cli.cli.imports import importing
from fastvideo_cli.cli.ranks import on_ranks
from fastvideo_cli.cli.reporter import Reporter, Tally
from fastvideo_cli.engine.engine import Engine
from fastvideo_cli.jobs import batch
from fastvideo_cli.jobs.backend import backend_for, check_backend
from fastvideo_cli.jobs.model import Model
from fastvideo_cli.jobs.resolve import resolve_machine
from fastvideo_cli.messages import EXIT_OK, notice
from fastvideo_cli.models.checkpoint import open_checkpoint
from fastvideo_cli.parallel.devices import check_device, claim_device
from fastvideo_cli.parallel.layout import local_ranks
from fastvideo_cli.parallel.mesh import Group, Mesh, init_mesh, init_world, launched_ranks
from fastvideo_cli.pool.loop import run_jobs
from fastvideo_cli.settings.overrides import Overrides
from fastvideo_cli.settings.rows import Row, read_rows, stream_rows
from fastvideo_cli.weights.files import component_class


def make_videos(overrides: Overrides) -> int:
    """Gives the exit status."""
    overrides = resolve_machine(overrides)
    device, ranks = overrides["device"], overrides["num_gpus"]
    check_device(device, local_ranks(ranks))
    # Under torchrun this is already one of the ranks. Otherwise it is alone so far.
    world = init_world(claim_device(device)) if launched_ranks() else Group()
    streamed = overrides.get("jobs") == "-"
    rows = [] if streamed else world.run_on_rank0(lambda: read_rows(overrides))
    videos = batch.count_videos(rows, overrides)
    model = Model.open(open_checkpoint(overrides["model_path"]), overrides, videos)
    model.check_ranks_agree(world)

    if streamed:
        work = partial(_serve_standard_input, model)
    else:
        checked = world.run_on_rank0(lambda: _check(rows, model))
        if not checked.pending:
            return EXIT_OK
        work = partial(_serve_batch, model, checked, single_video=videos == 1)
    model.fetch()
    return on_ranks(work, ranks, device, model.settings.timeout)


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


def _serve_batch(model: Model, checked: batch.Checked, single_video: bool) -> int:
    mesh = init_mesh(claim_device(model.settings.device), model.settings)
    for job in checked.samples.values():  # so that a backend is refused before the weights load
        backend_for(job, model.family, mesh.device)
    return _serve(_load(model, mesh), checked.pending, single_video)


def _serve_standard_input(model: Model) -> int:
    mesh = init_mesh(claim_device(model.settings.device), model.settings)
    check_backend(model.settings, model.family, mesh.device)
    engine = _load(model, mesh)
    if mesh.world.rank == 0:
        say("Ready for rows on standard input.")
    return _serve(engine, batch.expand(stream_rows(), model), single_video=False)


def _load(model: Model, mesh: Mesh) -> Engine:
    with importing("diffusers"):
        import diffusers
        import transformers

        diffusers.utils.logging.disable_progress_bar()
        transformers.utils.logging.disable_progress_bar()
        component_class("diffusers", model.family.pipelines[0])  # which brings in the models
    return Engine(model, mesh)


def _serve(engine: Engine, requests: Iterable[batch.Request], single_video: bool) -> int:
    world = engine.mesh.world
    with Reporter(single_video, shows_progress=world.rank == 0) as reporter:
        run_jobs(engine, requests, reporter)
    total = sum(world.all_gather_object(reporter.tally), Tally())
    if world.rank == 0 and not single_video:
        say(f"{total.done} video(s) done, {total.failed} failed.")
    return total.exit_status
