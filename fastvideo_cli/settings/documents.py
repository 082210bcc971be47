"""Users' files as text, and YAML or JSON as a tree that keeps repeated keys and guesses no types."""

import json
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


def parse_json(text: str, source: object, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except ValueError as error:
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


def _too_big(source: object) -> InputError:
    return InputError(f"{source} has over {MAX_VALUES} values or {MAX_DEPTH} levels, the limits for a config.")


def _check_yaml_size(text: str, source: object) -> None:
    """Runs on the parser's events, since `yaml.compose` recurses without a limit."""
    depth = 0
    for index, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH or index > 2 * MAX_VALUES:
            raise _too_big(source)


def _compose_yaml(text: str, source: object) -> yaml.Node | None:
    try:
        _check_yaml_size(text, source)
        return yaml.compose(text, yaml.SafeLoader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        reason = str(error).replace('in "<unicode string>",', "at")
        one_line = " ".join(reason.split())
        raise InputError(
            f"{source} is not valid YAML: {one_line}\nText with a colon or a leading symbol needs quotes."
        ) from None


def yaml_tree(text: str, source: object) -> Any:
    values_seen = count(1)

    def convert(node: yaml.Node, depth: int) -> Any:
        if depth > MAX_DEPTH or next(values_seen) > MAX_VALUES:
            raise _too_big(source)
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
    text = read_text(path, MAX_CONFIG_BYTES)
    parse = json_tree if path.suffix.lower() == ".json" else yaml_tree
    tree = parse(text, path)
    if not isinstance(tree, Pairs):
        raise InputError(f"{path} must hold settings by name, like `height: 480`.")
    return tree
