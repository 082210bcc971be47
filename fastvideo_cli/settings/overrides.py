"""A layer is one source's settings: a preset, a file, or the flags. Later layers win."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from fastvideo_cli.messages import InputError, flag, notice
from fastvideo_cli.settings.documents import Entry, canonical
from fastvideo_cli.settings.foreign import XDIT, translate
from fastvideo_cli.settings.schema import Settings

Overrides = dict[str, Any]  # None takes back what an earlier layer set

# What a layer may hold beside settings: a size that an image may reshape, a record's fingerprints, and two entries
# of a model in configs/models.yaml.
NOT_SETTINGS = ("preset_size", "recorded_inputs", "gpu_dtypes", "former_defaults")
SPARSE_ONLY = ("window", "tile", "dense_steps", "mask_strategy_file_path", "max_attention_error", "save_strategy")
LAYOUT = ("num_gpus", "sp_size", "ring_degree", "cfg_parallel", "dp_size")


class Rule(NamedTuple):
    """A setting that makes others meaningless: it drops them from earlier layers, and refuses them in its own."""

    name: str
    excludes: tuple[str, ...]
    when: Callable[[Any], bool] = lambda value: True


RULES = (
    Rule("attention", SPARSE_ONLY, lambda value: value == "dense"),
    Rule("kv_exchange", ("warmup_steps",), lambda value: value == "fresh"),
    Rule("window", ("mask_strategy_file_path",)),
    Rule("window", ("max_attention_error",), lambda value: value != "auto"),
    Rule("mask_strategy_file_path", ("window", "max_attention_error")),
    Rule("prompt_txt", ("prompt", "jobs")),
)
# These drop from earlier layers too, but may stand beside what they drop.
SUPERSEDES = {
    "mask_strategy_file_path": ("dense_steps",),
    "max_attention_error": ("window", "mask_strategy_file_path"),
    "timesteps": ("num_inference_steps", "flow_shift"),
    "lora_path": ("lora_scale",),
    "lora_path_2": ("lora_scale_2",),
    "prompt": ("prompt_txt",),
    "jobs": ("prompt_txt",),
}
GUIDED_ONLY = ("negative_prompt", "guidance_scale_2", "guidance_schedule", "cfg_parallel")


@cache
def _reader(name: str) -> TypeAdapter:
    field = Settings.model_fields[name]
    kind: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    return TypeAdapter(kind)


def read_value(name: str, value: Any, place: str) -> Any:
    """`value` as the type of the setting `name`."""
    if name in XDIT:
        raise InputError(f"{place} is xDiT's name. Use {XDIT[name]}.")
    if name not in Settings.model_fields:
        nearest = get_close_matches(name[:100], Settings.model_fields, n=1, cutoff=0)
        raise InputError(f"{place} is not a setting. The nearest is {nearest[0]}.")
    try:
        return None if value is None else _reader(name).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if isinstance(value, list | tuple) and "string" in reason:
            reason = "should be text; in a file, put text that has brackets or a colon in quotes"
        raise InputError(f"{place} is {reprlib.repr(value)}, but {reason[0].lower()}{reason[1:]}.") from None


def read_overrides(entries: Iterable[Entry]) -> Overrides:
    """Check one source's entries, and report all of its errors at once."""
    layer: Overrides = {}
    places: dict[str, str] = {}
    errors = []
    for key, value, place in entries:
        name = canonical(key)
        try:
            if name in places:
                raise InputError(f"{place} is given twice; the first is {places[name]}.")
            places[name] = place
            layer[name] = read_value(name, value, place)
        except InputError as error:
            errors.append(str(error))
    for rule in _rules_in(layer):
        for other in rule.excludes:
            if layer.pop(other, None) is not None and rule.name in layer:
                errors.append(
                    f"{places[other]} has no meaning beside {places[rule.name]} ({layer[rule.name]}). Drop one."
                )
    if errors:
        raise InputError("\n".join(errors))
    return layer


def read_flags(values: Mapping[str, Any], others: Sequence[str] = ()) -> Overrides:
    """`others` are the words of the command that are none of our flags, such as FastVideo's dotted overrides."""
    entries = [Entry(key, value, flag(key)) for key, value in values.items() if value is not None]
    words = list(others)
    while words:
        name, joined, value = (word := words.pop(0)).partition("=")
        if not name.startswith("--"):
            raise InputError(f"{word!r} belongs to no flag. Put text with spaces in quotes, after --prompt.")
        if not joined:
            value = words.pop(0) if words and not words[0].startswith("--") else "true"
        entries.append(Entry(name[2:], value, name))
    return read_overrides(translate(entries))


def read_keywords(values: Mapping[str, Any]) -> Overrides:
    return read_overrides(Entry(key, value, key) for key, value in values.items() if value is not None)


def _rules_in(layer: Overrides) -> list[Rule]:
    return [rule for rule in RULES if layer.get(rule.name) is not None and rule.when(layer[rule.name])]


def _outdated_layout(earlier: Overrides, overrides: Overrides, loses_halves: bool) -> set[str]:
    """The earlier factors of the layout that could no longer multiply out."""
    if "num_gpus" in overrides:  # with old keys, the ring shapes the video
        return set(LAYOUT) - ({"ring_degree"} if earlier.get("kv_exchange", "fresh") != "fresh" else set())
    factor = overrides.get("ring_degree", 1) * (1 + overrides.get("cfg_parallel", False)) * overrides.get("dp_size", 1)
    if "sp_size" in overrides or earlier.get("num_gpus", factor) % factor:
        return {"num_gpus"}
    reshaped = overrides.keys() & {"cfg_parallel", "dp_size"} or (loses_halves and earlier.get("cfg_parallel"))
    return {"sp_size"} if reshaped and "num_gpus" in earlier else set()


def _without_overruled_timesteps(layers: Sequence[Overrides]) -> Iterator[Overrides]:
    """A later shift or another step count overrules timesteps. They then leave only their number, and drop nothing."""
    for index, layer in enumerate(layers):
        count, later = len(layer.get("timesteps") or ()), layers[index + 1 :]
        overruled = count and any(
            one.get("flow_shift") or one.get("num_inference_steps") not in (None, count) for one in later
        )
        yield layer | {"timesteps": None, "num_inference_steps": count} if overruled else layer


def merge(*layers: Overrides) -> Overrides:
    merged: Overrides = {}
    guidance = next(
        (layer["guidance_scale"] for layer in reversed(layers) if layer.get("guidance_scale") is not None), 2
    )
    for layer in _without_overruled_timesteps(layers):
        overrides = {name: value for name, value in layer.items() if value is not None}
        dropped = {*layer, *(other for rule in _rules_in(layer) for other in rule.excludes)}
        dropped.update(other for name in overrides for other in SUPERSEDES.get(name, ()))
        if guidance <= 1 and "guidance_scale" in overrides:
            dropped.update(GUIDED_ONLY)
        dropped |= _outdated_layout(merged, overrides, loses_halves="cfg_parallel" in dropped)
        merged = {name: value for name, value in merged.items() if name not in dropped} | overrides
        if overrides.keys() & {"window", "mask_strategy_file_path", "max_attention_error"}:
            merged["attention"] = "sta"
    return merged


def fixed_window(overrides: Overrides) -> Overrides:
    """For benchmarks and plans, which have no real attention to choose windows from."""
    automatic = overrides.get("attention") == "sta" and overrides.get("window", "auto") == "auto"
    if not automatic or "mask_strategy_file_path" in overrides:
        return overrides
    notice(
        "--window auto depends on the weights and the prompt. Assuming 3,3,3; pass --window or a saved strategy for "
        "another."
    )
    return merge(overrides, {"window": (3, 3, 3)})
