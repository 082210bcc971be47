"""The types of settings. Each reads a value the way people type it, from a flag, a file or Python."""

import os
import re
from itertools import pairwise
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("needs a number, not true or false")
    return value


def _choice(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _text(value: Any) -> Any:
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise ValueError("holds bytes that are not valid text")
    return value


def _path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    given = _text(os.fspath(value))
    if not given.strip() or "\0" in given:
        raise ValueError("needs a path")
    # A closing separator is kept: it is how a folder that does not exist yet is told from a file.
    return os.path.abspath(os.path.expanduser(given)) + (os.sep if given.endswith(("/", os.sep)) else "")


def _place(value: Any) -> Any:
    """A path where one exists; otherwise a name to look up elsewhere."""
    if isinstance(value, str) and not value.startswith(("/", ".", "~")) and not os.path.exists(value):
        return value.strip()
    return str(Path(_path(value))) if isinstance(value, str | os.PathLike) else value


def _model(value: Any) -> Any:
    return value if value == "demo" else _place(value)


def split_numbers(value: Any) -> Any:
    return re.split(r"\s*[,x×]\s*|\s+", value.lower().strip().strip("()[] ")) if isinstance(value, str) else value


def _triple(value: Any) -> tuple[int, ...]:
    parts = split_numbers(value)
    numbers = [str(part).strip() for part in parts] if isinstance(parts, list | tuple) else []
    if len(numbers) != 3 or not all(re.fullmatch(r"0*[1-9][0-9]{0,5}", number) for number in numbers):
        raise ValueError("needs three whole numbers above 0, for time, height and width, like 3,3,3")
    return tuple(map(int, numbers))


def _window(value: Any) -> Any:
    return "auto" if isinstance(value, str) and _choice(value) == "auto" else _triple(value)


def _several(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _falling(values: tuple[float, ...]) -> tuple[float, ...]:
    if not 0 < len(values) <= 1000 or values[0] > 1000 or any(a <= b for a, b in pairwise((*values, 0))):
        raise ValueError("needs falling numbers from at most 1000 to above 0, like 1000,750,500,250")
    return values


def _template(value: str) -> str:
    for _, name, spec, conversion in Formatter().parse(value):
        padded = name in ("seed", "index") and re.fullmatch(r"(0?[0-9]{1,2})?d?", spec or "")
        if name is not None and (conversion or not (padded or (name == "prompt" and not spec))):
            raise ValueError("may hold only {prompt}, {seed} and {index}, the numbers perhaps padded like {index:03}")
    if not value.strip() or os.path.isabs(value) or "\0" in value:
        raise ValueError("needs a name within --output-path, like {prompt}-{index}.mp4")
    return value


def _steps(value: Any) -> int | str:
    text = str(value).replace(" ", "")
    if re.fullmatch(r"[0-9]{1,6}", text):
        return int(text)
    if re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,6})?%", text) and float(text[:-1]) <= 100:
        return text
    raise ValueError("needs a number of steps like 12, or a share of up to 100% like 24%")


def _dtype(value: Any) -> Any:
    name = _choice(str(value)).removeprefix("torch.")
    return {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}.get(name, name)


def _finite(value: float) -> float:
    if not abs(value) < 1e6:
        raise ValueError("needs a finite number under a million")
    return value


Choice = BeforeValidator(_choice)
Precision = BeforeValidator(_dtype)
ComponentDtype = Annotated[Literal["auto", "fp32", "bf16", "fp16"], Precision]
Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_switch)]
Number = Annotated[float, BeforeValidator(_not_a_switch), AfterValidator(_finite)]
Text = Annotated[str, Field(max_length=100_000), BeforeValidator(_text)]
FilePath = Annotated[str, BeforeValidator(_path)]
Place = Annotated[str, Field(min_length=1), BeforeValidator(_place)]
Model = Annotated[str, Field(min_length=1), BeforeValidator(_model)]
Triple = Annotated[tuple[int, int, int], BeforeValidator(_triple)]
Steps = Annotated[int | str, BeforeValidator(_steps)]
Window = Annotated[tuple[int, int, int] | Literal["auto"], BeforeValidator(_window)]
Places = Annotated[tuple[Place, ...], BeforeValidator(_several)]
Numbers = Annotated[tuple[Number, ...], BeforeValidator(_several)]
Timesteps = Annotated[tuple[Number, ...], BeforeValidator(split_numbers), AfterValidator(_falling)]
JobsPath = Annotated[str, BeforeValidator(lambda value: value if value == "-" else _path(value))]
Template = Annotated[Text, AfterValidator(_template)]
