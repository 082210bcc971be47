"""Strategy files: a window for every step, layer and head."""

import json
import re
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

from fastvideo_cli.messages import InputError
from fastvideo_cli.settings.documents import parse_json, read_text
from tile_attn.geometry import Tiling, Triple

STRATEGY_VERSION = 1
MAX_STRATEGY_BYTES = 128 << 20
WHOLE = 1_000_001  # an extent that covers its axis on any grid
DENSE = (WHOLE, WHOLE, WHOLE)

Windows = tuple[Triple, ...]  # one per head


def of_heads(windows: Windows, heads: Iterable[int]) -> Windows:
    return tuple(windows[head] for head in heads)


@dataclass(frozen=True)
class Strategy:
    rows: tuple[tuple[Windows, ...], ...]  # by step, then layer
    tiles: Triple | None = None  # the tile grid that it was made on, where that is known
    tiling: Tiling | None = None  # our own files know their tokens too

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.rows), len(self.rows[0]), len(self.rows[0][0])

    def windows(self, step: int, steps: int, layer: int) -> Windows:
        """The windows for a run of any length and size."""
        windows = self.rows[step * len(self.rows) // steps][layer]
        if self.tiles is None:
            return windows
        t, h, w = self.tiles
        return tuple((WHOLE if a >= t else a, WHOLE if b >= h else b, WHOLE if c >= w else c) for a, b, c in windows)

    def check_fits(self, path: str, layers: int, heads: int) -> None:
        if self.shape[1:] != (layers, heads):
            raise InputError(
                f"{path} is for {self.shape[1]} layers × {self.shape[2]} heads, but this model has {layers} × "
                f"{heads}.\n"
                "Make one for it with: --window auto --save-strategy FILE"
            )


def _window(value: Any, place: str) -> Triple:
    if not (isinstance(value, list) and len(value) == 3 and all(type(n) is int and 0 < n < WHOLE for n in value)):
        raise InputError(
            f"{place} is {reprlib.repr(value)}, but a window is three whole numbers above 0, like [3, 3, 3]."
        )
    return value[0], value[1], value[2]


def _from_flat(entries: dict[str, Any], path: str) -> Strategy:
    """FastVideo's form: `"step_layer_head": [t, h, w]`."""
    table: dict[tuple[int, ...], Triple] = {}
    distinct: dict[Triple, Triple] = {}
    for key, value in entries.items():
        if not re.fullmatch(r"(0|[1-9][0-9]{0,5})(_(0|[1-9][0-9]{0,5})){2}", key):
            raise InputError(
                f'{path} has the key {reprlib.repr(key)}, but a strategy\'s keys are like "0_12_3": step, layer, head.'
            )
        window = _window(value, f"{path}: {key}")
        table[tuple(map(int, key.split("_")))] = distinct.setdefault(window, window)
    steps, layers, heads = (max(key[axis] for key in table) + 1 for axis in range(3))
    if len(table) != steps * layers * heads:
        missing = next(key for key in product(range(steps), range(layers), range(heads)) if key not in table)
        raise InputError(
            f"{path} has {len(table)} entries, but {steps} steps × {layers} layers × {heads} heads need "
            f"{steps * layers * heads}. The first one missing is {'_'.join(map(str, missing))}."
        )
    rows = tuple(
        tuple(tuple(table[step, layer, head] for head in range(heads)) for layer in range(layers))
        for step in range(steps)
    )
    # The form has no metadata, and writes dense as the whole tile grid. So a first step of one window,
    # which no other exceeds and some fall short of, gives that grid away.
    first = {window for windows in rows[0] for window in windows}
    largest = tuple(map(max, zip(*distinct)))
    return Strategy(rows, rows[0][0][0] if first == {largest} and len(distinct) > 1 else None)


def _from_ours(entries: dict[str, Any], path: str) -> Strategy:
    if entries["format_version"] != STRATEGY_VERSION:
        raise InputError(
            f"{path} is of format {reprlib.repr(entries['format_version'])}, and this release reads strategies of "
            f"format {STRATEGY_VERSION}."
        )
    try:
        windows = dict(enumerate(_window(window, f"{path}: a window") for window in entries["windows"]))
        rows = tuple(tuple(tuple(windows[index] for index in heads) for heads in step) for step in entries["steps"])
        shapes = {(len(row), len(heads)) for row in rows for heads in row or [()]}
        whole = shapes == {(entries["layers"], entries["heads"])} and bool(entries["layers"] and entries["heads"])
        tiling = Tiling(*(_window(entries[name], f"{path}: {name}") for name in ("grid", "tile")))
    except (KeyError, TypeError):
        whole = False
    if not whole:
        raise InputError(
            f"{path} is no whole strategy. It needs layers, heads, grid, tile, windows, and steps that hold an index "
            f"into windows for every layer and head."
        )
    return Strategy(rows, tiling.tiles, tiling)


def read_strategy(path: str) -> Strategy:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key, value in pairs:
            if key in entries:
                raise InputError(f"the key {reprlib.repr(key)} is given twice")
            entries[key] = value
        return entries

    entries = parse_json(read_text(path, MAX_STRATEGY_BYTES), path, object_pairs_hook=without_repeats)
    if not isinstance(entries, dict) or not entries:
        raise InputError(f'{path} is no strategy, which holds entries like "0_12_3": [3, 3, 3].')
    return (_from_ours if "format_version" in entries else _from_flat)(entries, path)


def to_ours(strategy: Strategy, key: str) -> str:
    """A list of the distinct windows, and for each step a line of indices into it, by layer and head."""
    assert strategy.tiling
    windows = sorted({window for row in strategy.rows for windows in row for window in windows})
    number = {window: index for index, window in enumerate(windows)}
    about = {"format_version": STRATEGY_VERSION, "key": key, "layers": strategy.shape[1], "heads": strategy.shape[2]}
    lines = [
        f' "{name}": {json.dumps(value)},'
        for name, value in (
            about | {"grid": strategy.tiling.grid, "tile": strategy.tiling.tile_size, "windows": windows}
        ).items()
    ]
    steps = (
        json.dumps([[number[window] for window in windows] for windows in row], separators=(",", ":"))
        for row in strategy.rows
    )
    return "\n".join(["{", *lines, ' "steps": [', "  " + ",\n  ".join(steps), " ]", "}", ""])


def to_flat(strategy: Strategy) -> str:
    keys = product(*map(range, strategy.shape))
    return json.dumps({f"{step}_{layer}_{head}": strategy.rows[step][layer][head] for step, layer, head in keys}) + "\n"
