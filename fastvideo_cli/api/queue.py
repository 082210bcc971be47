"""A generator's unfinished jobs, and the threads that run them."""

import os
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from fastvideo_cli.api.job import OnStep, VideoJob
from fastvideo_cli.api.ranks import LocalRank, PooledRanks, Task
from fastvideo_cli.api.stream import StreamJob
from fastvideo_cli.engine.events import Done

T = TypeVar("T")


class JobQueue:
    """Not a `ThreadPoolExecutor`, which would make the whole queue before the program may end."""

    def __init__(self, ranks: LocalRank | PooledRanks) -> None:
        self.ranks = ranks
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._closed = False
        self._unfinished: set[VideoJob] = set()
        self._waiting: SimpleQueue[VideoJob | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._busy_threads: set[int] = set()  # those inside a job, or one of its callbacks

    def submit(self, job: VideoJob) -> None:
        if self.ranks.has_peers:
            # A thread's collectives would interleave with the script's own, differently on each rank.
            self._refuse_while_streaming()
            self._run_here(job)
            if not job.cancelled() and isinstance(error := job.exception(), KeyboardInterrupt):
                raise error
        else:
            self._enqueue(job)

    def _enqueue(self, job: VideoJob) -> None:
        with self._lock:
            self._accept(job)
            if len(self._threads) < self.ranks.replicas:
                self._threads.append(threading.Thread(target=self._serve, name="fastvideo", daemon=True))
                self._threads[-1].start()
            self._waiting.put(job)

    def result_of(self, job: VideoJob[T]) -> T:
        """Run the job, and wait for it. Ctrl-C stops it, and keeps its journal."""
        self._refuse_inside_job("wait for another video")
        self._refuse_while_streaming()
        try:
            if isinstance(self.ranks, LocalRank):
                self._run_here(job)  # with this thread's torch modes and profiler, and Ctrl-C acts at once
            else:
                self.submit(job)
            return job.result()
        except KeyboardInterrupt:
            job._stop(keep_journal=True)
            wait([job])
            raise

    def frames_of(self, task: Task[Done], on_step: OnStep | None) -> Generator[np.ndarray, None, None]:
        """Run the job while its frames are read. Closing this cancels it, and Ctrl-C keeps its journal."""
        self._refuse_inside_job("wait for another video")
        self._refuse_while_streaming()
        # Under torchrun, the job's collectives must not run beside those of the reader's loop.
        job = StreamJob(task, on_step, chunks_ahead=0 if self.ranks.has_peers else 1)
        self._enqueue(job)
        try:
            yield from job.frames()
        except KeyboardInterrupt:
            job._stop(keep_journal=True)
            raise
        finally:
            job.cancel()
            if threading.get_ident() not in self._busy_threads:  # where a garbage collection may close it
                wait([job])

    def wait(self) -> None:
        """A stream that this thread has left unread is cancelled."""
        self._refuse_inside_job("wait for its other videos")
        for stream in self._own_streams():
            stream.cancel()
        with self._lock:
            unfinished = list(self._unfinished)
        wait(unfinished)

    def close(self) -> None:
        """Unfinished jobs stop as after Ctrl-C."""
        with self._lock:
            if self._closed or os.getpid() != self._owner:  # a forked copy has no threads, and owns no ranks
                return
            unfinished = [job for job in self._unfinished if not job.done()]
            if any(job.running() for job in unfinished):
                self._refuse_inside_job("close")
            self._closed = True
        try:
            for job in sorted(unfinished, key=VideoJob.running):  # the queued ones first, so that none starts
                job._stop(keep_journal=True)
            wait(unfinished)
        finally:
            for _ in self._threads:
                self._waiting.put(None)
            self.ranks.close()

    def _accept(self, job: VideoJob) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeError("The generator is closed. Make another with VideoGenerator.from_pretrained.")
            self._unfinished.add(job)
        job.add_done_callback(self._forget)
        job.while_awaited = self._awaiting_job

    def _forget(self, job: Future) -> None:
        with self._lock:
            self._unfinished.discard(job)

    def _run_here(self, job: VideoJob) -> None:
        self._accept(job)
        with self._inside_job():
            job._execute(self.ranks)

    def _serve(self) -> None:
        while job := self._waiting.get():
            with self._inside_job():
                job._execute(self.ranks)
            del job  # or its frames would stay until the next one comes

    @contextmanager
    def _inside_job(self) -> Iterator[None]:
        self._busy_threads.add(threading.get_ident())
        try:
            yield
        finally:
            self._busy_threads.discard(threading.get_ident())

    @contextmanager
    def _awaiting_job(self) -> Iterator[None]:
        """Refuse a wait that could never end. A stream of this thread goes on, since the job may be the same video."""
        self._refuse_while_streaming()
        streams = self._own_streams()
        if len(streams) + 1 >= self.ranks.replicas:
            self._refuse_inside_job("wait for another video")
        for stream in streams:
            stream.let_run_freely(True)
        try:
            yield
        finally:
            for stream in streams:
                stream.let_run_freely(False)

    def _own_streams(self) -> list[StreamJob]:
        with self._lock:
            streams = [job for job in self._unfinished if isinstance(job, StreamJob) and not job.done()]
        return [stream for stream in streams if stream.reader == threading.get_ident()]

    def _refuse_while_streaming(self) -> None:
        if len(self._own_streams()) >= self.ranks.replicas:
            raise RuntimeError(
                "This thread has a stream open, which holds the ranks, so another video would never start. "
                "Read the stream to its end or close it first."
            )

    def _refuse_inside_job(self, action: str) -> None:
        if threading.get_ident() in self._busy_threads:
            raise RuntimeError(
                f"A generator cannot {action} inside on_step or a job's callback: it would never return."
            )
