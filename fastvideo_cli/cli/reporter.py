"""Show jobs' events: a progress bar, notices and errors on standard error, and each video's path on standard output."""

from dataclasses import dataclass
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from fastvideo_cli.cli.console import say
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
    """Call it with each event, inside a `with`. A run of one video keeps its bar and gets a summary."""

    def __init__(self, single_video: bool, shows_progress: bool) -> None:
        self.single_video = single_video
        self.shows_progress = shows_progress
        self.tally = Tally()
        self._bar: Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self._end_bar()

    def __call__(self, event: Event) -> None:
        match event:
            case Started():
                self._start_bar(event.steps)
            case Step() if self._bar:
                self._bar.update(self._bar.task_ids[0], completed=event.index + 1, total=event.total)
            case Notice():
                say(f"Notice: {event.text}")
            case Done():
                self._end_bar()
                self._done(event)
            case Failed():
                self._end_bar()
                self._failed(event)

    def _done(self, event: Done) -> None:
        self.tally.done += 1
        if event.record is None:
            say(f"Notice: Skipped: {event.video} is already made with these settings.")
        elif self.single_video:
            _summarise(event.record)
        print(f"{event.video}\n", end="", flush=True)  # in one write, since replicas share the stream

    def _failed(self, event: Failed) -> None:
        if event.status == EXIT_BAD_INPUT:
            self.tally.input_errors += 1
        else:
            self.tally.run_errors += 1
        say(f"Error: {event.text}")

    def _start_bar(self, steps: int) -> None:
        console = Console(stderr=True)
        if not self.shows_progress or not (self.single_video or console.is_terminal):
            return
        columns = ("Denoising", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
        self._bar = Progress(
            *columns, console=console, refresh_per_second=2, redirect_stdout=False, transient=not self.single_video
        )
        self._bar.add_task("", total=steps)
        self._bar.start()

    def _end_bar(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _summarise(record: Record) -> None:
    stages, attention = record["stages"], record["attention"]
    seconds = ", ".join(f"{name} {stage['seconds']:.1f} s" for name, stage in stages.items())
    peak = max(stage["peak_memory_bytes"] for stage in stages.values())
    say(f"Time:      {seconds}")
    say(f"Attention: {record['settings']['attention']} on {attention['backend']}, density {attention['density']:.2f}")
    if record["approximations"]:
        say(f"Approximated: {'; '.join(record['approximations'])}")
    say(f"Machine:   {record['layout']['num_gpus']} × {record['device']}, peak memory {gigabytes(peak)} a rank")
