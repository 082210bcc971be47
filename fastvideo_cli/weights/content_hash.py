"""The hash of a large file's whole contents, which is computed once and then kept in the user's cache."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from fastvideo_cli.messages import InputError
from fastvideo_cli.settings.cache import cache_folder

BLOCK_BYTES = 8 << 20  # part of the hash's definition: blocks are hashed apart, so that all cores can work
MAX_THREADS = 16
# A file system's clock may tick this slowly. Until it has ticked, another write would leave the file's times the same.
CLOCK_TICK_SECONDS = 2
WAIT_SECONDS = 60  # for another rank that is hashing the same file
HASH_LENGTH = 64


def content_hash(path: Path) -> str:
    """Return the SHA-256 of the SHA-256s of the file's blocks."""
    path = path.resolve()
    entry = cache_folder() / "hashes" / hashlib.sha256(os.fsencode(path)).hexdigest()
    if kept := _read_entry(entry, path):
        return kept
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # without a cache that can be written, each run hashes again
            entry.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(entry.with_suffix(".lock"), timeout=WAIT_SECONDS))
        return _read_entry(entry, path) or _hash_and_keep(path, entry)


def _identity(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read_entry(entry: Path, path: Path) -> str | None:
    """Return the kept hash, unless the file has changed or the entry was written only in part."""
    try:
        identity, _, kept = entry.read_text("ascii", "replace").partition("\n")
    except OSError:
        return None
    return kept if identity == _identity(path) and len(kept) == HASH_LENGTH else None


def _hash_and_keep(path: Path, entry: Path) -> str:
    identity = _identity(path)
    is_settled = abs(time.time() - path.stat().st_ctime) > CLOCK_TICK_SECONDS
    result = _hash_blocks(path)
    if _identity(path) != identity:
        raise InputError(f"{path} changed while it was being read. Run this again once it is written.")
    if is_settled:
        with suppress(OSError):
            entry.write_text(f"{identity}\n{result}")
    return result


def _hash_blocks(path: Path) -> str:
    with path.open("rb", buffering=0) as file, ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as threads:

        def hash_block(offset: int) -> bytes:
            return hashlib.sha256(os.pread(file.fileno(), BLOCK_BYTES, offset)).digest()

        offsets = range(0, path.stat().st_size, BLOCK_BYTES)
        return hashlib.sha256(b"".join(threads.map(hash_block, offsets))).hexdigest()
