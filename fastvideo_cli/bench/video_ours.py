"""Our side of `fastvideo bench video`: two videos, on the path that `fastvideo generate` takes."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fastvideo_cli.bench.video_times import VideoTime, side_report
from fastvideo_cli.engine.events import Done, Emit, Event, Failed, Notice
from fastvideo_cli.engine.progress import never_cancelled
from fastvideo_cli.jobs.batch import Request
from fastvideo_cli.jobs.job import Job
from fastvideo_cli.jobs.model import Model
from fastvideo_cli.messages import Failure, log
from fastvideo_cli.models.checkpoint import Checkpoint
from fastvideo_cli.outputs.record import Record
from fastvideo_cli.pool.batch import run_batch
from fastvideo_cli.pool.loading import load_engine
from fastvideo_cli.pool.loop import run_jobs
from fastvideo_cli.pool.pool import Pool
from fastvideo_cli.settings.overrides import Overrides

Run = Callable[[Request, Emit], None]


def time_ours(
    checkpoint: Checkpoint, overrides: Overrides, videos: dict[str, Overrides], folder: Path, started: float
) -> dict[str, Any]:
    """Write each video to `folder`. `started` is when this process was, by the wall clock."""
    model = Model.open(checkpoint, overrides, videos=1).for_batch()
    cold_request, warm_request = (
        Request(index, video | {"output_path": str(folder / f"ours-{name}.mp4")})
        for index, (name, video) in enumerate(videos.items())
    )
    with _loaded(model, sample=cold_request.prepare(model)) as run:
        until_loaded = time.time() - started
        cold, _ = _time_video(run, cold_request)
        warm, record = _time_video(run, warm_request)
    load_seconds = cold.stages["load"]["seconds"]
    report = side_report(until_loaded - load_seconds, cold._replace(seconds=load_seconds + cold.seconds), warm)
    return report | {
        "compile": record["settings"]["compile"],
        **{key: record[key] for key in ("device", "layout", "attention", "approximations")},
    }


@contextmanager
def _loaded(model: Model, sample: Job) -> Iterator[Run]:
    if model.settings.num_gpus == 1:
        engine = load_engine(model, [sample])
        yield lambda request, emit: run_jobs(engine, [request], emit)
        return
    with closing(Pool(model, [sample])) as pool:
        pool.load()
        yield lambda request, emit: run_batch(pool, [request], emit, never_cancelled)


def _time_video(run: Run, request: Request) -> tuple[VideoTime, Record]:
    outcomes: list[Done | Failed] = []

    def emit(event: Event) -> None:
        if isinstance(event, Notice):
            log.warning(event.text)
        elif isinstance(event, Done | Failed):
            outcomes.append(event)

    start = time.perf_counter()
    run(request, emit)
    seconds = time.perf_counter() - start
    (outcome,) = outcomes
    if isinstance(outcome, Failed):
        raise Failure(outcome.text, outcome.status)
    assert outcome.record
    return VideoTime(seconds, outcome.record["stages"]), outcome.record
