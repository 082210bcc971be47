"""Short hashes that tell one set of weights from another."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from fastvideo_cli.models.checkpoint import Checkpoint, component_classes

SAMPLES = 2048
SAMPLE_BYTES = 4096


def fingerprint_files(paths: Iterable[Path]) -> str:
    """A hash of sizes and contents. A file over 8 MiB is sampled evenly, so that 60 GB take a moment."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(f"{size}:".encode())
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                file.seek(offset)
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def fingerprint_model(checkpoint: Checkpoint) -> str:
    if checkpoint.revision:
        return checkpoint.revision
    assert checkpoint.folder
    folders = [checkpoint.folder / name for name in sorted(component_classes(checkpoint.configs["model_index"]))]
    files = [path for folder in folders for path in sorted(folder.glob("[!.]*")) if path.is_file()]
    return fingerprint_files([checkpoint.folder / "model_index.json", *files])
