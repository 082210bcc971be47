"""Take the stored jobs in turn, make them on the pool, and keep the pool loaded."""

import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from fastvideo_cli.engine.events import Event, Notice, Started, Step
from fastvideo_cli.jobs.batch import Request
from fastvideo_cli.messages import (
    EXIT_BAD_INPUT,
    Cancelled,
    Failure,
    InputError,
    Interrupted,
    RankFailure,
    explain,
    notices_to,
)
from fastvideo_cli.outputs.fragments import is_fragmented
from fastvideo_cli.outputs.journal import journalled_steps
from fastvideo_cli.outputs.target import workspace
from fastvideo_cli.pool.pool import LoadFailure, Pool
from fastvideo_cli.pool.turns import Turns
from fastvideo_cli.server.catalogue import Catalogue
from fastvideo_cli.server.metrics import Metrics
from fastvideo_cli.server.store import Store, StoredJob

MAX_RANK_DEATHS = 3
# A service manager signals the ranks along with the server. Such a death must not count, so it is counted this late.
SHUTDOWN_GRACE_SECONDS = 2
MAX_RETRY_SECONDS = 60
SECONDS_PER_DAY = 86400
SWEEP_SECONDS = 10


@dataclass
class Running:
    """What only the memory holds of a job that a replica has taken."""

    notices: list[str]
    started: bool = False
    starts: int = 0  # it starts again when another replica's rank dies
    is_fragmented: bool = False
    steps_done: int = 0
    steps: int = 1
    cancelled: bool = False
    wants_preview: bool = False  # previews are made only while somebody looks at them
    preview: tuple[int, np.ndarray] | None = field(default=None, repr=False)  # with the steps that were done


class Runner:
    def __init__(self, catalogue: Catalogue, store: Store, say: Callable[[str], None]) -> None:
        self.catalogue = catalogue
        self.store = store
        self.say = say
        self.pool = Pool(catalogue.model)
        self.running: dict[str, Running] = {}
        self.failure: Exception | None = None  # after which the server cannot go on
        self._turns = Turns(self.pool.replicas)
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self.metrics = Metrics()
        self.metrics.ready.set_function(lambda: self.pool.is_loaded)
        self.metrics.running.set_function(lambda: len(self.running))
        self.metrics.queued.set_function(self._count_waiting)

    def start(self, on_failure: Callable[[], None]) -> None:
        self.store.purge(*self.store.deleted())
        for model, jobs in self.store.queue_lengths().items():
            if model == self.catalogue.model_name:
                self.say(f"Taking up {jobs} unfinished job(s).")
            else:
                self.say(f"Notice: {jobs} job(s) are for the model {model}, and wait for a server that has it.")

        def guarded(work: Callable[[], None]) -> None:
            try:
                work()
            except Interrupted:
                pass
            except Exception as error:
                self.failure = error
                on_failure()

        works = [self._keep_loaded, self._sweep, *[self._feed_replica] * self._turns.threads]
        self._threads = [threading.Thread(target=guarded, args=(work,), daemon=True) for work in works]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Running jobs stay queued, and keep their journals."""
        self._stopping.set()
        self.wake()
        self.pool.close()
        for thread in self._threads:
            thread.join()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def delete(self, job_id: str) -> bool:
        """A running job stops at the end of its step, and its files go then."""
        if not self.store.delete(job_id):
            return False
        with self._changed:
            if running := self.running.get(job_id):
                running.cancelled = True
                return True
        self.store.purge(job_id)
        return True

    def expires_at(self, job: StoredJob) -> float | None:
        days = self.catalogue.options.keep_days
        return job.ended_at + days * SECONDS_PER_DAY if days and job.ended_at else None

    def _count_waiting(self) -> int:
        return max(0, self.store.queue_lengths().get(self.catalogue.model_name, 0) - len(self.running))

    # The threads

    def _keep_loaded(self) -> None:
        """A failed load is no job's fault, so it fails none. Only bad input ends the server."""
        delay = 0
        while not self._stopping.wait(delay):
            try:
                ranks = self.pool.load()
            except LoadFailure as failure:
                if failure.status == EXIT_BAD_INPUT:
                    raise
                delay = min(2 * delay or 1, MAX_RETRY_SECONDS)
                self.say(f"Error: {failure.text}\nLoading again in {delay} s.")
                continue
            delay = 0
            self.say("The model is loaded.")
            self.wake()
            death = ranks.outcome.exception()
            if not self._stopping.is_set():
                self.metrics.rank_deaths.inc()
                self.say(f"Error: {death}\nLoading again.")

    def _sweep(self) -> None:
        days = self.catalogue.options.keep_days
        while True:
            if days:
                self.store.expire(time.time() - days * SECONDS_PER_DAY)
            self.store.checkpoint()
            if self._stopping.wait(SWEEP_SECONDS):
                return

    def _feed_replica(self) -> None:
        while not self._stopping.is_set():
            with self._turns.take() as end_turn:
                if job := self._take():
                    self._run(job, end_turn)

    def _run(self, job: StoredJob, on_landing: Callable[[], None]) -> None:
        running = self.running[job.id]
        try:
            self._attempt(job, running, on_landing)
        finally:
            with self._changed:
                del self.running[job.id]
                self._changed.notify_all()
        if running.cancelled:
            self.store.purge(job.id)

    def _take(self) -> StoredJob | None:
        with self._changed:
            while not self._stopping.is_set():
                queued = self.store.queued(self.catalogue.model_name, limit=len(self.running) + 1)
                job = next((job for job in queued if job.id not in self.running), None)
                if job and self.pool.is_loaded:
                    self.running[job.id] = Running(list(job.notices))
                    return job
                self._changed.wait()
        return None

    # One job

    def _attempt(self, job: StoredJob, running: Running, on_landing: Callable[[], None]) -> None:
        video = self.store.video_path(job)
        if video.exists():  # the server was killed just after it landed
            self._complete(job, running)
            return
        try:
            request = self._prepare(job)
            running.is_fragmented = bool(request.job and is_fragmented(request.job.settings))
            self.pool.run(request, partial(self._follow, running), lambda _: running.cancelled, on_landing)
        except Cancelled:
            self.metrics.ended.labels("cancelled").inc()
        except (LoadFailure, Interrupted):
            pass  # the job stays queued
        except RankFailure as death:
            running.started = False
            self._count_death(job, request, death)
        except Exception as error:
            code = "invalid_value" if isinstance(error, InputError) else "generation_failed"
            self._fail(job, code, explain(error).text)
        else:
            self._complete(job, running)

    def _prepare(self, job: StoredJob) -> Request:
        request = self.catalogue.request(self.store.order_of(job), self.store.video_path(job))
        with notices_to(lambda _: None):  # they were given when the job was accepted
            return replace(request, job=request.prepare(self.catalogue.model), is_independent=True)

    def _count_death(self, job: StoredJob, request: Request, death: RankFailure) -> None:
        if self._stopping.wait(SHUTDOWN_GRACE_SECONDS):
            return
        assert request.job
        folder = workspace(self.store.video_path(job))
        steps = journalled_steps(folder, request.job.key, request.job.settings.denoising_steps)
        if self.store.count_rank_death(job, steps) >= MAX_RANK_DEATHS:
            self._fail(job, "rank_died", f"A rank died {MAX_RANK_DEATHS} times in a row at one step. {death.text}")

    def _complete(self, job: StoredJob, running: Running) -> None:
        video = self.store.video_path(job)
        shutil.rmtree(workspace(video), ignore_errors=True)  # which a kill may have left
        self.store.complete(job.id, running.notices)
        self.metrics.ended.labels("completed").inc()
        self.metrics.job_seconds.observe(time.time() - job.created_at)
        self.say(f"Made {video}")

    def _follow(self, running: Running, event: Event) -> None:
        match event:
            case Started():
                running.started, running.steps = True, event.steps
                running.starts += 1
            case Step():
                running.steps_done, running.steps = max(running.steps_done, event.index + 1), event.total
                if running.wants_preview and event.preview:
                    running.wants_preview = False
                    with suppress(Failure):  # the video matters more
                        running.preview = event.index + 1, event.preview()
            case Notice():
                if (text := self.catalogue.for_clients(event.text)) not in running.notices:
                    running.notices.append(text)

    def _fail(self, job: StoredJob, code: str, text: str) -> None:
        self.store.fail(job.id, code, self.catalogue.for_clients(text))
        self.metrics.ended.labels("failed").inc()
        self.say(f"Error: {job.id}: {text}")
