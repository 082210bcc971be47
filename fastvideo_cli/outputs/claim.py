"""Which run may make a video."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from fastvideo_cli.messages import Cancelled, RunError, warn
from fastvideo_cli.outputs.files import writing
from fastvideo_cli.outputs.target import Target, find_target, first_release_workspace, named_file, workspace
from fastvideo_cli.settings.schema import Settings


def _take_over_earlier_journal(video: Path, key: str) -> None:
    earlier, folder = first_release_workspace(video), workspace(video)
    if not folder.exists() and (earlier / f"{key}.owner").exists():
        with suppress(Timeout), FileLock(earlier / "lock", timeout=0):
            earlier.rename(folder)


@contextmanager
def _removed_when_done(folder: Path) -> Iterator[None]:
    """An error or an interruption keeps the journal, so that the same command goes on from it."""
    try:
        yield
    except Cancelled:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def claim(settings: Settings, key: str) -> Iterator[Target]:
    """The target, locked against other runs. Its workspace is removed once the video is safe or cancelled."""
    while not (target := find_target(settings, key)).finished:
        folder = workspace(target.video)
        with writing(target.video):
            _take_over_earlier_journal(target.video, key)
            folder.mkdir(parents=True, exist_ok=True)
        owner = folder / f"{key}.owner"
        lock = FileLock(folder / "lock", thread_local=False)  # another thread may finish the file
        try:
            lock.acquire(timeout=1)  # long enough for a run that has just taken it to say who it is
        except Timeout:
            if owner.exists() or named_file(settings.output_path):
                raise RunError(f"Another run is making {target.video} now.") from None
            continue
        try:
            # The run that held the lock before may have finished this video, or taken its name.
            if folder.exists() and find_target(settings, key) == target:
                with writing(target.video):
                    owner.touch()
                if target.passed_over:
                    warn(f"{target.passed_over}. It is kept, and this video becomes {target.video.name}.")
                with _removed_when_done(folder):
                    yield target
                return
        finally:
            lock.release()
    if (workspace(target.video) / f"{key}.owner").exists():  # a run was killed just after it finished
        with suppress(Timeout), FileLock(workspace(target.video) / "lock", timeout=0):
            shutil.rmtree(workspace(target.video), ignore_errors=True)
    yield target
