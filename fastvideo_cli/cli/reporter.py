"""Show jobs' events: a progress bar, notices and errors on standard error, and each video's path on standard output."""

import sys
import threading
from dataclasses import dataclass
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn, TimeRemainingColumn

from fastvideo_cli.cli.console import describe_streaming, say
from fastvideo_cli.engine.events import Done, Event, Failed, Notice, Started, Step
from fastvideo_cli.messages import EXIT_BAD_INPUT, EXIT_FAILURE, EXIT_OK, gigabytes
from fastvideo_cli.outputs.record import Record


@dataclass
class Tally:
    done: int = 0
    input_errors: int = 0
    run_errors: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.done + other.done, self.input_errors + other.input_errors, self.run_errors + other.run_errors)

    @property
    def failed(self) -> int:
        return self.input_errors + self.run_errors

    @property
    def exit_status(self) -> int:
        if self.run_errors:
            return EXIT_FAILURE
        return EXIT_BAD_INPUT if self.input_errors else EXIT_OK


class Reporter:
    """Call it with each event, from any thread, inside a `with`. A single video keeps its bar and gets a summary."""

    def __init__(self, single_video: bool, shows_progress: bool) -> None:
        self.single_video = single_video
        self.shows_progress = shows_progress
        self.tally = Tally()
        self._bars: Progress | None = None
        self._bar_of_job: dict[int, TaskID] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        with self._lock:
            for job_id in list(self._bar_of_job):
                self._end_bar(job_id)

    def __call__(self, event: Event) -> None:
        with self._lock:
            self._show(event)

    def is_cancelled(self, job_id: int) -> bool:
        return False

    def _show(self, event: Event) -> None:
        match event:
            case Started() if event.job_id not in self._bar_of_job:
                self._start_bar(event)
            case Step() if self._bars and event.job_id in self._bar_of_job:
                self._bars.update(self._bar_of_job[event.job_id], completed=event.index + 1, total=event.total)
            case Notice():
                say(f"Notice: {event.text}")
            case Done():
                self._end_bar(event.job_id)
                self._done(event)
            case Failed():
                self._end_bar(event.job_id)
                self._failed(event)

    def _done(self, event: Done) -> None:
        self.tally.done += 1
        if event.record is None:
            say(f"Notice: Skipped: {event.video} is already made with these settings.")
        elif self.single_video:
            _summarise(event.record)
        if event.video:
            print(f"{event.video}\n", end="", flush=True)  # in one write, since replicas share the stream

    def _failed(self, event: Failed) -> None:
        if event.status == EXIT_BAD_INPUT:
            self.tally.input_errors += 1
        else:
            self.tally.run_errors += 1
        say(f"Error: {event.text}")

    def _start_bar(self, event: Started) -> None:
        console = Console(stderr=True)
        if not self.shows_progress or not (self.single_video or console.is_terminal):
            return
        if self._bars is None:
            columns = ("Denoising", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
            # Paths that are printed to the same terminal must go above the other replicas' bars.
            self._bars = Progress(
                *columns,
                console=console,
                refresh_per_second=2,
                redirect_stdout=sys.stdout.isatty(),
                transient=not self.single_video,
            )
        self._bar_of_job[event.job_id] = self._bars.add_task("", total=event.steps)
        self._bars.start()

    def _end_bar(self, job_id: int) -> None:
        if self._bars is None or job_id not in self._bar_of_job:
            return
        bar = self._bar_of_job.pop(job_id)
        if self._bar_of_job:
            self._bars.remove_task(bar)
        else:
            self._bars.stop()
            self._bars = None


def _summarise(record: Record) -> None:
    stages, attention = record["stages"], record["attention"]
    seconds = ", ".join(f"{name} {stage['seconds']:.1f} s" for name, stage in stages.items())
    peak = max(stage["peak_memory_bytes"] for stage in stages.values())
    say(f"Time:      {seconds}")
    say(f"Attention: {record['settings']['attention']} on {attention['backend']}, density {attention['density']:.2f}")
    if streaming := record["streaming"]:
        say(f"Stream:    {describe_streaming(streaming)}")
    if record["approximations"]:
        say(f"Approximated: {'; '.join(record['approximations'])}")
    say(f"Machine:   {record['layout']['num_gpus']} × {record['device']}, peak memory {gigabytes(peak)} a rank")
