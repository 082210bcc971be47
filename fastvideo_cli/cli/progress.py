"""How far the running videos are: as bars on a terminal, and as lines in a log."""

import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn, TimeRemainingColumn

from fastvideo_cli.cli.console import inform, is_quiet, is_verbose
from fastvideo_cli.engine.events import Step

SECONDS_BETWEEN_LINES = 10


class Display(Protocol):
    def start(self, job_id: int, steps: int) -> None:
        """A job that resumes after a rank's death starts twice."""

    def advance(self, step: Step) -> None: ...

    def end(self, job_id: int) -> None:
        """Whether or not it has started."""

    def close(self) -> None: ...


def choose_display(videos: int | None) -> Display:
    """`videos` is the number that it will see, if that is known."""
    if Console(stderr=True).is_terminal and not (is_quiet() or is_verbose()):
        return Bars(stays=videos == 1)
    return Lines(videos, interval=0 if is_verbose() else SECONDS_BETWEEN_LINES)


class Bars:
    def __init__(self, stays: bool) -> None:
        self._stays = stays
        self._bars: Progress | None = None
        self._bar_of_job: dict[int, TaskID] = {}

    def start(self, job_id: int, steps: int) -> None:
        if job_id in self._bar_of_job:
            return
        if self._bars is None:
            columns = ("Denoising", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
            # Paths that are printed to the same terminal must go above the other replicas' bars.
            self._bars = Progress(
                *columns,
                console=Console(stderr=True),
                refresh_per_second=2,
                redirect_stdout=sys.stdout.isatty(),
                transient=not self._stays,
            )
        self._bar_of_job[job_id] = self._bars.add_task("", total=steps)
        self._bars.start()

    def advance(self, step: Step) -> None:
        if self._bars and step.job_id in self._bar_of_job:
            self._bars.update(self._bar_of_job[step.job_id], completed=step.index + 1, total=step.total)

    def end(self, job_id: int) -> None:
        if self._bars is None or job_id not in self._bar_of_job:
            return
        bar = self._bar_of_job.pop(job_id)
        if self._bar_of_job:
            self._bars.remove_task(bar)
        else:
            self._bars.stop()
            self._bars = None

    def close(self) -> None:
        for job_id in list(self._bar_of_job):
            self.end(job_id)


@dataclass
class _Pace:
    """Of one job. Recent steps count most, since replayed, dense and sparse ones take different times."""

    last_time: float
    seconds_per_step: float | None = None
    share_done: float = 0.0

    def note(self, step: Step, now: float) -> None:
        seconds = now - self.last_time
        self.seconds_per_step = seconds if step.index < 2 else (seconds + (self.seconds_per_step or seconds)) / 2
        self.last_time = now
        self.share_done = (step.index + 1) / step.total


class Lines:
    """One after the first step, and then one every `interval` seconds."""

    def __init__(self, videos: int | None, interval: float) -> None:
        self._videos = videos
        self._interval = interval
        self._paces: dict[int, _Pace] = {}
        self._ended = 0
        self._first_start: float | None = None
        self._last_line: float | None = None

    def start(self, job_id: int, steps: int) -> None:
        now = time.monotonic()
        self._paces[job_id] = _Pace(now)
        self._first_start = self._first_start or now

    def advance(self, step: Step) -> None:
        now = time.monotonic()
        pace = self._paces[step.job_id]
        pace.note(step, now)
        if self._last_line is not None and now - self._last_line < self._interval:
            return
        self._last_line = now
        done = step.index + 1
        left = _clock((step.total - done) * (pace.seconds_per_step or 0))
        inform(f"Denoising: step {done} of {step.total}, about {left} left.{self._of_batch(now)}")

    def end(self, job_id: int) -> None:
        self._paces.pop(job_id, None)
        self._ended += 1

    def close(self) -> None:
        self._paces.clear()

    def _of_batch(self, now: float) -> str:
        if self._videos is None or self._videos == 1 or self._first_start is None:
            return ""
        done = self._ended + sum(pace.share_done for pace in self._paces.values())
        left = _clock((now - self._first_start) * (self._videos - done) / done)
        return f" {self._ended} of {self._videos} videos are done, and all in about {left}."


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e9))))
