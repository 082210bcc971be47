"""Short hashes that tell one set of weights from another."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from fastvideo_cli.models.checkpoint import Checkpoint, components_of

SAMPLES = 2048
SAMPLE_BYTES = 4096


def file_version(path: str | Path) -> tuple[int, int, int] | None:
    """Changes whenever the file does, so it can key a cache."""
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_ino, status.st_ctime_ns, status.st_size


def fingerprint_files(paths: Iterable[Path]) -> str:
    """A hash of sizes and contents. A file over 8 MiB is sampled evenly, so that 60 GB take a moment."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(f"{size}:".encode())
        stride = max(SAMPLE_BYTES, size // SAMPLES)
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def fingerprint_model(checkpoint: Checkpoint) -> str:
    if checkpoint.revision:
        return checkpoint.revision
    assert checkpoint.folder
    files = [checkpoint.folder / "model_index.json"]
    components = components_of(checkpoint.configs["model_index"]).values()
    for folder in sorted({component.folder for component in components if component.folder}):
        not_hidden = (checkpoint.folder / folder).glob("[!.]*")
        files += sorted(path for path in not_hidden if path.is_file())
    return fingerprint_files(files)
