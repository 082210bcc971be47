"""`--trace`: a profiler trace that Perfetto opens."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from fastvideo_cli.outputs.files import atomic
from fastvideo_cli.parallel.mesh import Group


@contextmanager
def traced(path: str | None, key: str, ranks: Group) -> Iterator[None]:
    """Of the first rank."""

    def export() -> None:
        with atomic(Path(str(path))) as partial:
            assert profile
            profile.export_chrome_trace(str(partial))

    with torch.profiler.profile() if path and ranks.rank == 0 else nullcontext() as profile:
        if profile:
            profile.add_metadata("key", key)
        yield
    if path:
        ranks.run_on_rank0(export)
