"""Where a video goes, whether it is there already, and which run may make it."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from fastvideo_cli.messages import Cancelled, InputError, RunError, flag
from fastvideo_cli.outputs import frames
from fastvideo_cli.outputs.files import check_writable
from fastvideo_cli.outputs.formats import FORMATS, suffix_format
from fastvideo_cli.outputs.names import automatic_names
from fastvideo_cli.outputs.record import read_record, record_path
from fastvideo_cli.settings.schema import Settings
from fastvideo_cli.settings.values import STANDARD_STREAM

OTHER_FORMATS = (".mkv", ".avi", ".m4v", ".png", ".jpg", ".jpeg", ".json")
GAPS = 3  # numbered names that may have been deleted before ours
EXTRAS = ("save_latents", "save_frames", "save_strategy", "trace")  # the other files that a run may write


class Target(NamedTuple):
    video: Path
    finished: bool


def workspace(video: Path) -> Path:
    """Holds the lock, the journal and the unfinished files of the run that is making `video`."""
    name_hash = hashlib.sha256(os.fsencode(record_path(video).stem.casefold())).hexdigest()
    return video.with_name(f".{name_hash[:16]}.journal")


def named_file(output_path: str) -> Path | None:
    """None for a folder."""
    if output_path == STANDARD_STREAM:
        raise InputError(
            "--output-path - streams to standard output, which `fastvideo generate` does for a single video. "
            "Give a file or a folder here. In Python, generator.stream yields the frames."
        )
    path = Path(output_path)
    if output_path.endswith(os.sep) or os.path.isdir(path):
        return None
    if path.suffix.lower() in OTHER_FORMATS:
        suffixes = ", ".join(f".{name}" for name in FORMATS)
        raise InputError(f"--output-path {path}: end a video's name in one of {suffixes}, or a folder's in /.")
    return path if suffix_format(path) else None


def _holds(video: Path, key: str) -> bool:
    record = read_record(video)
    return record.get("key") == key and video.is_file() and video.stat().st_size == record.get("video_bytes")


def _is_free(video: Path, key: str) -> bool:
    """A record of our own may be left from a run that was killed just before its video landed."""
    return not video.exists() and (not record_path(video).exists() or read_record(video).get("key") == key)


def _choose_in_folder(settings: Settings, key: str) -> Path:
    """The name of this video or its journal, or else the first unused one. Another run's journal keeps its name."""
    folder = Path(settings.output_path)
    unused: list[Path] = []
    check_writable(folder / next(automatic_names(settings)))
    for name in automatic_names(settings):
        video = folder / name
        owners = [path.stem for path in workspace(video).glob("*.owner")]
        if _holds(video, key) or (key in owners and _is_free(video, key)):
            return video
        if not owners and _is_free(video, key):
            unused.append(video)
        if len(unused) > GAPS:
            break
    return unused[0]


def _made_by(path: Path, setting: str, key: str) -> bool:
    if setting == "save_frames":
        return frames.key_of(path) == key
    try:
        metadata = safe_open(path, "pt").metadata() if setting == "save_latents" else json.loads(path.read_bytes())
        return metadata["key"] == key
    except (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError):
        return False


def _check_named(video: Path, settings: Settings, key: str) -> None:
    check_writable(video)
    if settings.overwrite or _holds(video, key) or _is_free(video, key):
        return
    if video.exists():
        problem = f"{video} exists, made with other settings or inputs"
    else:
        problem = f"{record_path(video)} exists, and is not this video's record"
    raise InputError(f"{problem}. Choose another --output-path, or pass --overwrite.")


def extra_files(settings: Settings) -> dict[str, Path]:
    """By the setting that names each. The first frame stands for a folder of them."""
    paths = {name: Path(getattr(settings, name)) for name in EXTRAS if getattr(settings, name)}
    return {name: path / frames.FIRST if name == "save_frames" else path for name, path in paths.items()}


def check_extras(settings: Settings, key: str, taken: set[Path]) -> None:
    """`taken` holds the run's other files."""
    for name, path in extra_files(settings).items():
        check_writable(path)
        if path in taken:
            raise InputError(f"{flag(name)} {path} would replace another of this run's files. Choose another name.")
        for file in frames.saved_frames(path.parent) if name == "save_frames" else [path]:
            if file.exists() and not settings.overwrite and not _made_by(file, name, key):
                raise InputError(f"{file} exists, from another run. Choose another {flag(name)}, or pass --overwrite.")
        taken.add(path)


def find_target(settings: Settings, key: str) -> Target:
    if video := named_file(settings.output_path):
        _check_named(video, settings, key)
    else:
        video = _choose_in_folder(settings, key)
    check_extras(settings, key, taken={video, record_path(video)})
    has_extras = all(path.exists() for path in extra_files(settings).values())
    return Target(video, finished=_holds(video, key) and has_extras and not settings.overwrite)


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
        folder.mkdir(parents=True, exist_ok=True)
        owner = folder / f"{key}.owner"
        lock = FileLock(folder / "lock")
        try:
            lock.acquire(timeout=1)  # long enough for a run that has just taken it to say who it is
        except Timeout:
            if owner.exists() or named_file(settings.output_path):
                raise RunError(f"Another run is making {target.video} now.") from None
            continue
        try:
            # The run that held the lock before may have finished this video, or taken its name.
            if folder.exists() and find_target(settings, key) == target:
                owner.touch()
                with _removed_when_done(folder):
                    yield target
                return
        finally:
            lock.release()
    if (workspace(target.video) / f"{key}.owner").exists():  # a run was killed just after it finished
        with suppress(Timeout), FileLock(workspace(target.video) / "lock", timeout=0):
            shutil.rmtree(workspace(target.video), ignore_errors=True)
    yield target
