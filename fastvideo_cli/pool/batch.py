"""Run a batch's requests on a pool's replicas."""

import threading
from collections.abc import Iterable
from queue import SimpleQueue

from fastvideo_cli.engine.events import Done, Emit, Failed
from fastvideo_cli.engine.progress import IsCancelled
from fastvideo_cli.jobs.batch import Request
from fastvideo_cli.messages import InputError, Interrupted, RunError
from fastvideo_cli.pool.loop import failed
from fastvideo_cli.pool.pool import LoadFailure, Pool


def run_batch(pool: Pool, requests: Iterable[Request], emit: Emit, is_cancelled: IsCancelled) -> None:
    """As `run_jobs`. Each replica takes the next request when it is free, and emits from a thread of its own."""
    remaining = iter(requests)
    reading = threading.Lock()
    ends: SimpleQueue[Exception | None] = SimpleQueue()

    def next_request() -> Request | None:
        with reading:
            return next(remaining, None)

    def feed_replica() -> None:
        try:
            while request := next_request():
                emit(_outcome(pool, request, emit, is_cancelled))
        except Exception as error:
            ends.put(error)
        else:
            ends.put(None)

    for _ in range(pool.replicas):
        threading.Thread(target=feed_replica, daemon=True).start()  # it may be left waiting for standard input
    for _ in range(pool.replicas):
        if error := ends.get():
            raise error


def _outcome(pool: Pool, request: Request, emit: Emit, is_cancelled: IsCancelled) -> Done | Failed:
    try:
        return pool.run(request, emit, is_cancelled)
    except (LoadFailure, Interrupted):
        raise  # no later request would fare better
    except (InputError, RunError) as error:
        return failed(request, error)
