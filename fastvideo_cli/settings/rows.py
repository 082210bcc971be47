"""The rows of a batch: lines of a prompt file, or JSON Lines from a file or standard input."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fastvideo_cli.messages import InputError
from fastvideo_cli.settings.documents import MAX_CONFIG_BYTES, MIB, Entry, Pairs, decode, json_tree, read_text
from fastvideo_cli.settings.overrides import Overrides, read_overrides, without_none

MAX_BATCH_BYTES = 256 * MIB
MAX_ROWS = 1_000_000


class Row(NamedTuple):
    place: str  # its file and line, for messages; empty for a run of one video
    overrides: Overrides
    error: str | None = None


def _json_row(place: str, line: str) -> Row:
    try:
        if len(line) > MAX_CONFIG_BYTES:
            raise InputError(f"{place} is longer than the limit of {MAX_CONFIG_BYTES // MIB} MiB.")
        pairs = json_tree(line, place)
        if not isinstance(pairs, Pairs):
            raise InputError(f'{place} must be one JSON object, like {{"prompt": "a fox", "seed": 1}}.')
        overrides = read_overrides(pair.entry(place) for pair in pairs)
        if overrides.get("jobs") or overrides.get("prompt_txt"):
            raise InputError(f"{place}: a row cannot name another batch.")
        return Row(place, without_none(overrides))
    except InputError as error:
        return Row(place, {}, str(error))


def _prompt_row(place: str, line: str) -> Row:
    try:
        return Row(place, read_overrides([Entry("prompt", line, f"{place}: the prompt")]))
    except InputError as error:
        return Row(place, {}, str(error))


def read_rows(overrides: Overrides) -> list[Row]:
    path = overrides.get("jobs") or overrides.get("prompt_txt")
    if not path:
        return [Row("", {})]
    text = read_text(path, MAX_BATCH_BYTES)
    if "\0" in text:
        raise InputError(f"{path} is not a text file.")
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} lines.")
    read_row = _json_row if overrides.get("jobs") else _prompt_row
    lines = (line.strip() for line in re.split(r"\r\n|\r|\n", text))
    rows = [read_row(f"{path}, line {number}", line) for number, line in enumerate(lines, start=1) if line]
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows


def stream_rows() -> Iterator[Row]:
    """Standard input is opened anew, since Python cannot exit while a thread is reading `sys.stdin`."""
    with open(0, "rb", closefd=False) as stream:
        for number, data in enumerate(stream, start=1):
            place = f"Standard input, line {number}"
            try:
                line = decode(data, place).strip()
                if line:
                    yield _json_row(place, line)
            except InputError as error:
                yield Row(place, {}, str(error))
