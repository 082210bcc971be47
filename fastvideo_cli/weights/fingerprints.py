"""Short hashes that tell one set of weights from another."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fastvideo_cli.models.checkpoint import Checkpoint, components_of

DIGEST_LENGTH = 32
SAMPLES = 2048
SAMPLE_BYTES = 4096
SEPARATOR = "+"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def file_version(path: str | Path) -> tuple[int, int, int] | None:
    """Changes whenever the file does, so it can key a cache."""
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_ino, status.st_ctime_ns, status.st_size


def fingerprint_files(paths: Iterable[Path]) -> str:
    """A hash of sizes and contents. A file over 8 MiB is sampled evenly, so that 60 GB take a moment."""
    total = hashlib.sha256()
    for path in files_in(paths):
        size = path.stat().st_size
        total.update(f"{size}:".encode())
        stride = max(SAMPLE_BYTES, size // SAMPLES)
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                total.update(file.read(SAMPLE_BYTES))
    return total.hexdigest()[:DIGEST_LENGTH]


def sampled_part(fingerprint: str) -> str:
    """Return the fingerprint without the hash of whole contents that large files add, as older records have it."""
    return fingerprint.partition(SEPARATOR)[0]


def files_in(paths: Iterable[Path]) -> Iterator[Path]:
    """A folder stands for the files in it that are not hidden."""
    for path in paths:
        yield from sorted(file for file in path.glob("[!.]*") if file.is_file()) if path.is_dir() else [path]


def model_files(checkpoint: Checkpoint) -> list[Path]:
    if not checkpoint.folder:
        return []
    components = components_of(checkpoint.configs["model_index"]).values()
    names = "model_index.json", *sorted({component.folder for component in components if component.folder})
    return list(files_in(checkpoint.folder / name for name in names))


def fingerprint_model(checkpoint: Checkpoint) -> str:
    return checkpoint.revision or fingerprint_files(model_files(checkpoint))
