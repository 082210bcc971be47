"""The job loop, which every rank runs. It prints nothing: all that happens is an event."""

from collections.abc import Iterable
from dataclasses import replace

from fastvideo_cli.engine.engine import Engine, IsCancelled, never_cancelled
from fastvideo_cli.engine.events import Done, Emit, Event, Failed, Notice, notices_as_events
from fastvideo_cli.jobs.batch import Request
from fastvideo_cli.messages import Cancelled, InputError, RunError, explain
from fastvideo_cli.pool.queue import share


def run_jobs(
    engine: Engine, requests: Iterable[Request], emit: Emit, is_cancelled: IsCancelled = never_cancelled
) -> None:
    """Make each request's video. Only the first rank's `requests` are read, and they may still be arriving.

    Replicas take them as they become free. A job's events come from its replica's first rank, and end with one `Done`
    or `Failed`. After a failure or a cancel, the loop goes on with the next job.
    """
    for request in share(requests, engine.mesh):
        outcome = _run_one(engine, request, emit, is_cancelled)
        if engine.mesh.replica.rank == 0:
            emit(outcome)


def _run_one(engine: Engine, request: Request, emit: Emit, is_cancelled: IsCancelled) -> Done | Failed:
    ranks = engine.mesh.replica

    def emit_with_place(event: Event) -> None:
        emit(replace(event, text=request.with_place(event.text)) if isinstance(event, Notice) else event)

    try:
        with notices_as_events(request.id, emit_with_place):
            job = request.job or ranks.run_on_rank0(lambda: request.prepare(engine.model))
        video, record = engine.run(job, emit_with_place, is_cancelled)
    except Exception as error:
        # Ours are raised by all ranks together. After any other, they could be at different collectives.
        if ranks.size > 1 and not isinstance(error, InputError | RunError):
            raise
        failure = explain(error)
        return Failed(request.id, request.with_place(failure.text), failure.status, isinstance(error, Cancelled))
    return Done(request.id, video, record)
