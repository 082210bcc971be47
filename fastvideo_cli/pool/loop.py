"""The job loop, which every rank runs. It prints nothing: all that happens is an event."""

from collections.abc import Iterable
from dataclasses import replace

from fastvideo_cli.engine.engine import Engine
from fastvideo_cli.engine.events import Done, Emit, Event, Failed, Notice, notices_as_events
from fastvideo_cli.engine.progress import IsCancelled, never_cancelled
from fastvideo_cli.jobs.batch import Request
from fastvideo_cli.messages import Cancelled, InputError, RunError, explain


def run_jobs(
    engine: Engine, requests: Iterable[Request], emit: Emit, is_cancelled: IsCancelled = never_cancelled
) -> None:
    """Make each request's video. Only the replica's first rank reads `requests`, which may still be arriving.

    A job's events come from that rank, and end with one `Done` or `Failed`. After a failure or a cancel, the loop goes
    on with the next job.
    """
    ranks = engine.mesh.replica
    remaining = iter(requests)
    while request := ranks.run_on_rank0(lambda: next(remaining, None)):
        outcome: Done | Failed
        try:
            outcome = run_job(engine, request, emit, is_cancelled)
        except Exception as error:
            # Ours are raised by all ranks together. After any other, they could be at different collectives.
            if ranks.size > 1 and not isinstance(error, InputError | RunError):
                raise
            outcome = failed(request, error)
        if ranks.rank == 0:
            emit(outcome)


def run_job(engine: Engine, request: Request, emit: Emit, is_cancelled: IsCancelled) -> Done:
    emit = with_place(request, emit)
    with notices_as_events(request.id, emit):
        job = request.job or engine.mesh.replica.run_on_rank0(lambda: request.prepare(engine.model))
    return engine.run(job, emit, is_cancelled)


def with_place(request: Request, emit: Emit) -> Emit:
    """Notices then say which row they are about."""

    def emit_with_place(event: Event) -> None:
        emit(replace(event, text=request.with_place(event.text)) if isinstance(event, Notice) else event)

    return emit_with_place


def failed(request: Request, error: Exception) -> Failed:
    failure = explain(error)
    return Failed(request.id, request.with_place(failure.text), failure.status, isinstance(error, Cancelled))
