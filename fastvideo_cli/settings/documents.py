"""Users' files as text, and YAML or JSON as a tree that keeps repeated keys and guesses no types."""

import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

import yaml

from fastvideo_cli.messages import InputError

MIB = 1 << 20
MAX_CONFIG_BYTES = MIB
MAX_DEPTH = 16
MAX_VALUES = 10_000  # after YAML's aliases are expanded
OTHER_CONFIG_FORMATS = {".toml": "TOML", ".ini": "an INI file", ".jsonl": "JSON Lines, which --jobs takes"}
# What a web page or a keyboard puts where YAML needs a colon and a plain space.
NOT_YAMLS_COLON = re.compile(r"(?m)^[^\S\n]*[A-Za-z][\w.-]*(?::(?P<space>[^\S \t\r\n])|(?P<colon>\uff1a)|:[^\s/])")


class Entry(NamedTuple):
    """A setting as the user wrote it, not yet checked."""

    key: str
    value: Any
    place: str  # for error messages: the flag, or the file, line and key


class Pair(NamedTuple):
    """A key and its value in a YAML or JSON document."""

    key: str
    value: Any
    line: int | None = None

    def entry(self, source: object, prefix: str = "") -> Entry:
        line = f", line {self.line}" if self.line else ""
        return Entry(prefix + self.key, self.value, f"{source}{line}: {prefix}{self.key[:100]}")


class Pairs(tuple[Pair, ...]):
    """A mapping as it was written: in order, and with any repeated keys."""

    def to_dict(self) -> dict[str, Any]:
        return {pair.key: pair.value for pair in self}


def canonical(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def decode(data: bytes, source: object) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise InputError(f"{source} cannot be decoded as UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def read_up_to(file: IO[bytes], limit: int) -> bytes:
    """Stops just past `limit`, so that the caller can tell a file that is too large.

    It reads in chunks, since `file.read(limit)` would allocate `limit` bytes even for a small file.
    """
    chunks = []
    for _ in range(limit // MIB + 1):
        chunk = file.read(MIB)
        if not chunk:
            break
        chunks.append(chunk)
    return b"".join(chunks)


def read_text(path: str | Path, limit: int) -> str:
    try:
        with Path(path).open("rb") as file:
            data = read_up_to(file, limit)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise InputError(f"{path} is larger than {limit // MIB} MiB, the limit for such a file.")
    return decode(data, path)


def _name_of(character: str) -> str:
    return f"a {unicodedata.name(character, 'special character').lower()} (U+{ord(character):04X})"


def parse_json(text: str, source: object, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 1]
        cause = "" if found.isascii() else f" It has {_name_of(found)} there."
        raise InputError(f"{source} is not valid JSON: {error}.{cause}") from None
    except ValueError as error:  # a number of thousands of digits
        raise InputError(f"{source} is not valid JSON: {error}.") from None
    except RecursionError:
        raise InputError(f"{source} is nested too deeply.") from None


def json_tree(text: str, source: object) -> Any:
    return parse_json(
        text,
        source,
        object_pairs_hook=lambda pairs: Pairs(Pair(*pair) for pair in pairs),
        parse_int=str,
        parse_float=str,
    )


def _check_limits(depth: int, values: int, source: object) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"{source} is nested more than {MAX_DEPTH} levels deep, the limit for a config.")
    if values > MAX_VALUES:
        raise InputError(f"{source} has over {MAX_VALUES:,} values, the limit for a config.")


def _colon_hint(text: str) -> str | None:
    """For YAML that has failed. Its parser blames a later line, or takes the whole file for one text."""
    match = NOT_YAMLS_COLON.search(text)
    if match is None:
        return None
    line = text.count("\n", 0, match.start()) + 1
    odd = match["space"] or match["colon"]
    found = f", but has {_name_of(odd)}" if odd else ""
    return f"Look at line {line}: a key needs a plain colon and a plain space after it{found}."


def _check_yaml_size(text: str, source: object) -> None:
    """Runs on the parser's events, since `yaml.compose` recurses without a limit."""
    depth = 0
    for index, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        _check_limits(depth, index // 2, source)


def _compose_yaml(text: str, source: object) -> yaml.Node | None:
    try:
        _check_yaml_size(text, source)
        return yaml.compose(text, yaml.SafeLoader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        reason = str(error).replace('in "<unicode string>",', "at")
        one_line = " ".join(reason.split())
        hint = _colon_hint(text) or "Text with a colon or a leading symbol needs quotes."
        raise InputError(f"{source} is not valid YAML: {one_line}\n{hint}") from None


def yaml_tree(text: str, source: object) -> Any:
    values_seen = count(1)

    def convert(node: yaml.Node, depth: int) -> Any:
        _check_limits(depth, next(values_seen), source)
        if isinstance(node, yaml.MappingNode):
            return Pairs(convert_mapping(node, depth))
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, depth + 1) for item in node.value]
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise InputError(f"{source}, line {node.start_mark.line + 1}: YAML tags are not read. Put text in quotes.")
        return None if node.tag.endswith(":null") else node.value

    def convert_mapping(node: yaml.MappingNode, depth: int) -> Iterator[Pair]:
        own_keys = {str(key.value) for key, _ in node.value if isinstance(key, yaml.ScalarNode)}
        for key, value in node.value:
            child = convert(value, depth + 1)
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{source}, line {line}: a key must be a plain name.")
            if key.value == "<<" and isinstance(child, Pairs):  # YAML's merge key
                yield from (pair for pair in child if pair.key not in own_keys)
            else:
                yield Pair(key.value, child, line)

    root = _compose_yaml(text, source)
    return Pairs() if root is None else convert(root, depth=0)


def read_tree(path: Path) -> Pairs:
    if path.suffix.lower() in OTHER_CONFIG_FORMATS:
        raise InputError(f"{path} is {OTHER_CONFIG_FORMATS[path.suffix.lower()]}, but a config must be YAML or JSON.")
    text = read_text(path, MAX_CONFIG_BYTES)
    parse = json_tree if path.suffix.lower() == ".json" else yaml_tree
    tree = parse(text, path)
    if not isinstance(tree, Pairs):
        raise InputError(f"{path} must hold settings by name, like `height: 480`. {_colon_hint(text) or ''}".strip())
    return tree
