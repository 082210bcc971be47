"""The rows of a batch: lines of a prompt file, or JSON Lines from a file or standard input."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastvideo_cli.messages import MAX_ERRORS, InputError, notice
from fastvideo_cli.settings.documents import MAX_CONFIG_BYTES, MIB, Entry, Pairs, json_tree, read_text
from fastvideo_cli.settings.foreign import translate
from fastvideo_cli.settings.overrides import Overrides, without_none
from fastvideo_cli.settings.prompt_table import read_prompt_column
from fastvideo_cli.settings.reading import read_overrides

MAX_BATCH_BYTES = 256 * MIB
MAX_ROWS = 1_000_000
BYTE_ORDER_MARK = "\ufeff"  # joining files leaves one before each
TABLES = {".csv": "a CSV table", ".tsv": "a TSV table"}
# What people give in place of a prompt list or of JSON Lines, by suffix and by how the text begins.
OTHER_SUFFIXES = {
    **TABLES,
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet"),
    **dict.fromkeys((".docx", ".doc", ".odt"), "a Word document"),
    **dict.fromkeys((".yaml", ".yml"), "YAML"),
    ".toml": "TOML",
    ".parquet": "a Parquet table",
    ".pdf": "a PDF",
}
OTHER_BEGINNINGS = {
    r"\{\\rtf": "rich text (RTF)",
    r"<(!doctype|html|\?xml)\b": "HTML or XML",
    r'\[\s*(\{|"[^\n]*"\s*(,|\]\s*\Z))': "a JSON array",
    r'\{ *\r?\n\s*"': "JSON over several lines",
}
JSON_LINE = re.compile(r'\{\s*"[^"\n]*"\s*:')
WANTED = {
    "prompt_txt": "--prompt-txt takes plain text, with a prompt on each line, in a .txt file, or a .csv of one column",
    "jobs": '--jobs takes JSON Lines: an object like {"prompt": "a fox"} on each line',
}


class Row(NamedTuple):
    place: str  # its file and line, for messages; empty for a run of one video
    overrides: Overrides
    error: str | None = None


def _too_long(place: str) -> str:
    return f"{place} is longer than the limit of {MAX_CONFIG_BYTES // MIB} MiB for a row."


def _json_row(place: str, line: str) -> Row:
    try:
        if len(line) > MAX_CONFIG_BYTES:
            raise InputError(_too_long(place))
        _refuse_other_format(place, _format_of_text(line), "jobs")
        pairs = json_tree(line, place)
        if not isinstance(pairs, Pairs):
            raise InputError(f'{place} must be one JSON object, like {{"prompt": "a fox", "seed": 1}}.')
        overrides = read_overrides(translate((pair.entry(place) for pair in pairs), place))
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


def _format_of_text(text: str) -> str | None:
    return next((name for start, name in OTHER_BEGINNINGS.items() if re.match(start, text, re.IGNORECASE)), None)


def _refuse_other_format(source: str, other: str | None, setting: str) -> None:
    if other:
        raise InputError(f"{source} is {other}, but {WANTED[setting]}.")


def _read_lines(path: str, setting: str) -> dict[int, str]:
    """Those that are not blank, by their numbers."""
    suffix = Path(path).suffix.lower()
    is_prompt_table = setting == "prompt_txt" and suffix in TABLES
    if not is_prompt_table:
        _refuse_other_format(path, OTHER_SUFFIXES.get(suffix), setting)
    text = read_text(path, MAX_BATCH_BYTES)
    if "\0" in text:
        raise InputError(f"{path} is not a text file.")
    _refuse_other_format(path, _format_of_text(text.lstrip()), setting)
    is_json = JSON_LINE.match(text.lstrip()) or path.lower().endswith((".jsonl", ".ndjson"))
    if setting == "prompt_txt" and is_json:
        _refuse_other_format(path, "JSON Lines, which --jobs takes", setting)
    if max(text.count("\n"), text.count("\r")) > MAX_ROWS:
        raise InputError(f"{path} has more than the limit of {MAX_ROWS:,} lines.")
    if is_prompt_table:
        return read_prompt_column(text, path)
    lines = map(_stripped, re.split(r"\r\n|\r|\n", text))
    return {number: line for number, line in enumerate(lines, start=1) if line}


def _stripped(line: str) -> str:
    return line.removeprefix(BYTE_ORDER_MARK).strip()


def until_too_many_errors(rows: Iterable[Row]) -> list[Row]:
    kept = []
    errors = 0
    for row in rows:
        kept.append(row)
        errors += bool(row.error)
        if errors > MAX_ERRORS or len(kept) > MAX_ROWS:
            break
    return kept


def read_rows(overrides: Overrides) -> list[Row]:
    setting = "jobs" if overrides.get("jobs") else "prompt_txt"
    path = overrides.get(setting)
    if not path:
        return [Row("", {})]
    lines = _read_lines(str(path), setting)
    if not lines:
        raise InputError(f"{path} has no rows.")
    comments = [number for number, line in lines.items() if line.startswith("#")]
    if comments and setting == "prompt_txt":
        notice(
            f"{path}, line {comments[0]} begins with #, as {len(comments)} line(s) do in all. A prompt list has no "
            "comments, so each of them becomes a video."
        )
    read_row = _json_row if setting == "jobs" else _prompt_row
    return until_too_many_errors(read_row(f"{path}, line {number}", line) for number, line in lines.items())


def stream_rows() -> Iterator[Row]:
    """Standard input is opened anew, since Python cannot exit while a thread is reading `sys.stdin`."""
    with open(0, "rb", closefd=False) as stream:
        text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape")
        try:
            for number, line in enumerate(iter(partial(text.readline, MAX_CONFIG_BYTES + 1), ""), start=1):
                place = f"Standard input, line {number}"
                if len(line) > MAX_CONFIG_BYTES:  # it may never end
                    yield Row(place, {}, f"{_too_long(place)} Nothing after it is read.")
                    return
                if _stripped(line):
                    yield _json_row(place, _stripped(line))
        except UnicodeDecodeError:
            yield Row("Standard input", {}, f"Standard input began as {text.encoding.upper()}, but does not go on so.")
