"""Check that a file can be written, and write it so that its final name never holds half of it."""

import os
import secrets
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fastvideo_cli.messages import InputError
from fastvideo_cli.outputs.names import LONGEST_NAME


def check_writable(path: Path) -> None:
    """Creates no folder: it tries the nearest one that exists."""
    try:
        longest_name = max(len(os.fsencode(name)) for name in path.parts)
        if longest_name > LONGEST_NAME + 1:  # an mp4's record has a name that is a byte longer
            raise InputError(f"Cannot write {path}: the name is too long.")
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it is not a file.")
        nearest_folder = next(folder for folder in path.parents if folder.exists())
        tempfile.TemporaryFile(dir=nearest_folder).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def check_new(path: Path, overwrite: bool, inputs: Sequence[str | Path]) -> None:
    check_writable(path.absolute())
    if any(os.path.realpath(path) == os.path.realpath(source) for source in inputs):
        raise InputError(f"{path} is also an input. Choose another name.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass --overwrite.")


@contextmanager
def atomic(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yields a temporary path to write to. That file replaces `path` once it is complete and synced to the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = (scratch or path.parent) / f".{secrets.token_hex(8)}.part"
    try:
        yield partial
        land(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def land(partial: Path, path: Path) -> None:
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_bytes(path: str | Path, data: bytes) -> None:
    with atomic(Path(path)) as partial:
        partial.write_bytes(data)
