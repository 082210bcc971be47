"""Hand out work to replicas as each becomes free."""

import pickle
import threading
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TypeVar

from fastvideo_cli.parallel.mesh import Mesh

T = TypeVar("T")
POLL = 0.02  # seconds; a blocking wait would hold the store's connection against the thread that fills it


def share(items: Iterable[T], mesh: Mesh) -> Iterator[T]:
    """This replica's share of the first rank's `items`, which may still be arriving. All of its ranks get each."""
    own = iter(items) if mesh.replica.size == mesh.world.size else _through_store(items, mesh)
    while (item := mesh.replica.run_on_rank0(lambda: next(own, None))) is not None:
        yield item


def _through_store(items: Iterable[T], mesh: Mesh) -> Iterator[T]:
    assert mesh.world.process_group
    store = mesh.world.process_group.get_group_store()

    def fill() -> None:
        ends = [None] * (mesh.world.size // mesh.replica.size)
        for number, item in enumerate(chain(items, ends), 1):
            store.set(f"work/{number}", pickle.dumps(item))  # type: ignore[arg-type]

    if mesh.world.rank == 0:
        threading.Thread(target=fill, daemon=True).start()
    while True:
        key = f"work/{store.add('work/taken', 1)}"
        while not store.check([key]):
            time.sleep(POLL)
        item = pickle.loads(store.get(key))
        store.delete_key(key)
        yield item
