"""Overrides are the settings from one source: a preset, a file, or the flags. When merged, later sources win."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cache, partial
from operator import eq
from typing import Annotated, Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from fastvideo_cli.messages import InputError, flag, notice
from fastvideo_cli.settings.documents import Entry, canonical
from fastvideo_cli.settings.foreign import XDIT, translate
from fastvideo_cli.settings.schema import Settings

Overrides = dict[str, Any]  # by setting; None resets what an earlier source set

# Keys that overrides may hold beside settings.
NOT_SETTINGS = (
    "preset_size",  # a preset's height and width, which an input image may reshape
    "recorded_inputs",  # the fingerprints in a record that is used as a config
    "gpu_dtypes",  # from the model's entry in configs/models.yaml
    "former_defaults",  # likewise
    "add_on",  # an `AddOn`
    "for_whole_videos",  # the names of what a preset has set, and a causal video does without
)
IMPLY_STA = ("window", "mask_strategy_file_path", "max_attention_error")
STA_ONLY = (*IMPLY_STA, "save_strategy")
TOPK_ONLY = ("density", "tile_score")
VSA_ONLY = ("vsa_sparsity",)
SPARSE_ONLY = (*STA_ONLY, *TOPK_ONLY, *VSA_ONLY, "tile", "dense_steps")
IMPLIED_ATTENTION = dict.fromkeys(IMPLY_STA, "sta") | dict.fromkeys(TOPK_ONLY, "topk") | dict.fromkeys(VSA_ONLY, "vsa")
# For each kind of attention, the settings that belong to the other kinds.
NOT_FOR_ATTENTION = {
    "dense": SPARSE_ONLY,
    "sta": TOPK_ONLY + VSA_ONLY,
    "topk": STA_ONLY + VSA_ONLY,
    "vsa": STA_ONLY + TOPK_ONLY,
}
LAYOUT = ("num_gpus", "sp_size", "ring_degree", "cfg_parallel", "dp_size")


class AddOn(NamedTuple):
    """A preset whose settings wait until the model and the device are known. Later sources overrule them as usual."""

    name: str
    settings: Overrides

    def without(self, names: set[str]) -> "AddOn":
        return AddOn(self.name, {name: value for name, value in self.settings.items() if name not in names})


class Rule(NamedTuple):
    """A setting that makes others meaningless: it drops them from earlier sources, and refuses them in its own."""

    name: str
    excludes: tuple[str, ...]
    when: Callable[[object], bool] = lambda value: True


RULES = (
    *(Rule("attention", others, partial(eq, kind)) for kind, others in NOT_FOR_ATTENTION.items()),
    *(Rule(name, NOT_FOR_ATTENTION[kind]) for name, kind in IMPLIED_ATTENTION.items()),
    Rule("kv_exchange", ("warmup_steps",), lambda value: value == "fresh"),
    Rule("window", ("mask_strategy_file_path",)),
    Rule("window", ("max_attention_error",), lambda value: value != "auto"),
    Rule("mask_strategy_file_path", ("window", "max_attention_error")),
    Rule("prompt_txt", ("prompt", "jobs")),
)
# These also drop settings from earlier sources, but may appear beside them in one source.
SUPERSEDES = {
    "mask_strategy_file_path": ("dense_steps",),
    "max_attention_error": ("window", "mask_strategy_file_path"),
    "timesteps": ("num_inference_steps", "flow_shift"),
    "lora_path": ("lora_scale",),
    "lora_path_2": ("lora_scale_2",),
    "prompt": ("prompt_txt",),
    "jobs": ("prompt_txt",),
}
GUIDED_ONLY = (
    *("negative_prompt", "guidance_scale_2", "guidance_schedule", "cfg_parallel"),
    *("audio_guidance_scale", "modality_scale", "stg_scale", "guidance_rescale"),
)
CAUSAL_ONLY = ("kv_window", "kv_sink")
# What a preset chooses for a model that makes its video all at once.
WHOLE_VIDEO_SAMPLING = frozenset(
    ("guidance_scale", *GUIDED_ONLY, "scheduler", "num_inference_steps", "flow_shift", "attention", *SPARSE_ONLY)
)


def without_none(values: Mapping[str, Any]) -> Overrides:
    return {name: value for name, value in values.items() if value is not None}


def uses_stale_kv(overrides: Overrides) -> bool:
    return overrides.get("kv_exchange", "fresh") != "fresh"


@cache
def _validator(name: str) -> TypeAdapter:
    field = Settings.model_fields[name]
    annotation: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    return TypeAdapter(annotation)


def read_value(name: str, value: object, place: str) -> Any:
    """`value` as the type of the setting `name`."""
    if name in XDIT:
        raise InputError(f"{place} is xDiT's name. Use {XDIT[name]}.")
    if name not in Settings.model_fields:
        nearest = get_close_matches(name[:100], Settings.model_fields, n=1, cutoff=0)
        raise InputError(f"{place} is not a setting. The nearest is {nearest[0]}.")
    if value is None:
        return None
    try:
        return _validator(name).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if isinstance(value, list | tuple) and "string" in reason:
            reason = "should be text; in a file, put text that has brackets or a colon in quotes"
        raise InputError(f"{place} is {reprlib.repr(value)}, but {reason[0].lower()}{reason[1:]}.") from None


def read_overrides(entries: Iterable[Entry]) -> Overrides:
    """Check one source's entries, and report all of its errors at once."""
    overrides: Overrides = {}
    places: dict[str, str] = {}
    errors = []
    for key, value, place in entries:
        name = canonical(key)
        if name in places:
            errors.append(f"{place} is given twice; the first is {places[name]}.")
            continue
        places[name] = place
        try:
            overrides[name] = read_value(name, value, place)
        except InputError as error:
            errors.append(str(error))
    for rule in _active_rules(overrides):
        for other in rule.excludes:
            # Removing it keeps two settings that exclude each other from being reported twice.
            excluded_value = overrides.pop(other, None)
            if excluded_value is not None and rule.name in overrides:
                errors.append(
                    f"{places[other]} has no meaning beside {places[rule.name]} ({overrides[rule.name]}). Drop one."
                )
    if errors:
        raise InputError("\n".join(errors))
    return overrides


def _parse_unknown_flags(arguments: Sequence[str]) -> Iterator[Entry]:
    """Each is `--name=value`, `--name value`, or a bare `--name`, which means true."""
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("--"):
            raise InputError(f"{argument!r} belongs to no flag. Put text with spaces in quotes, after --prompt.")
        name, equals_sign, value = argument.partition("=")
        if not equals_sign:
            value_follows = remaining and not remaining[0].startswith("--")
            value = remaining.pop(0) if value_follows else "true"
        yield Entry(name.removeprefix("--"), value, name)


def read_flags(values: Mapping[str, object], others: Sequence[str] = ()) -> Overrides:
    """`others` are the arguments that match none of our flags, such as FastVideo's dotted overrides."""
    entries = [Entry(key, value, flag(key)) for key, value in without_none(values).items()]
    entries.extend(_parse_unknown_flags(others))
    return read_overrides(translate(entries))


def read_keywords(values: Mapping[str, object]) -> Overrides:
    return read_overrides(Entry(key, value, place=key) for key, value in without_none(values).items())


def _active_rules(overrides: Overrides) -> list[Rule]:
    return [rule for rule in RULES if overrides.get(rule.name) is not None and rule.when(overrides[rule.name])]


def _with_implied_attention(overrides: Overrides) -> Overrides:
    kinds = [kind for name, kind in IMPLIED_ATTENTION.items() if overrides.get(name) is not None]
    return overrides | {"attention": kinds[0]} if kinds else overrides


def _superseded(overrides: Overrides, guidance_is_off: bool) -> set[str]:
    """The settings that `overrides` replaces, resets or makes meaningless in earlier sources."""
    names = set(overrides)
    for rule in _active_rules(overrides):
        names.update(rule.excludes)
    for name in without_none(overrides):
        names.update(SUPERSEDES.get(name, ()))
    if overrides.get("attention") == "vsa":  # which has its own
        names.update(("tile", "dense_steps"))
    if guidance_is_off and overrides.get("guidance_scale") is not None:
        names.update(GUIDED_ONLY)
    return names


def _outdated_layout(earlier: Overrides, later: Overrides, drops_cfg_parallel: bool) -> set[str]:
    """The earlier parallel degrees to drop, so that the rest can still multiply to `num_gpus`."""
    if "num_gpus" in later:
        outdated = set(LAYOUT)
        if uses_stale_kv(earlier):  # the video then depends on the ring's size
            outdated.remove("ring_degree")
        return outdated
    cfg_degree = 2 if later.get("cfg_parallel") else 1
    fewest_ranks = later.get("ring_degree", 1) * cfg_degree * later.get("dp_size", 1)
    if "sp_size" in later or earlier.get("num_gpus", fewest_ranks) % fewest_ranks != 0:
        return {"num_gpus"}
    loses_cfg_parallel = drops_cfg_parallel and earlier.get("cfg_parallel")
    regroups_ranks = "cfg_parallel" in later or "dp_size" in later or loses_cfg_parallel
    return {"sp_size"} if regroups_ranks and "num_gpus" in earlier else set()


def _overrules_timesteps(overrides: Overrides, steps: int) -> bool:
    return bool(overrides.get("flow_shift")) or overrides.get("num_inference_steps") not in (None, steps)


def _without_overruled_timesteps(sources: Sequence[Overrides]) -> Iterator[Overrides]:
    """A later flow shift or step count overrules `timesteps`. Only their number is kept, and they supersede nothing."""
    for index, overrides in enumerate(sources):
        steps = len(overrides.get("timesteps") or ())
        if steps and any(_overrules_timesteps(later, steps) for later in sources[index + 1 :]):
            yield overrides | {"timesteps": None, "num_inference_steps": steps}
        else:
            yield overrides


def _turns_guidance_off(sources: Sequence[Overrides]) -> bool:
    for overrides in reversed(sources):
        if overrides.get("guidance_scale") is not None:
            return overrides["guidance_scale"] <= 1
    return False


def merge(*sources: Overrides) -> Overrides:
    merged: Overrides = {}
    guidance_is_off = _turns_guidance_off(sources)
    for overrides in map(_with_implied_attention, _without_overruled_timesteps(sources)):
        values = without_none(overrides)
        dropped = _superseded(overrides, guidance_is_off)
        dropped |= _outdated_layout(merged, values, drops_cfg_parallel="cfg_parallel" in dropped)
        kept = {name: value for name, value in merged.items() if name not in dropped}
        if "add_on" in kept:
            kept["add_on"] = kept["add_on"].without(dropped)
        of_presets = (merged.get("for_whole_videos", set()) - dropped) | values.get("for_whole_videos", set())
        merged = kept | values | {"for_whole_videos": of_presets}
    return _without_presets_sampling_if_causal(merged)


def as_preset(overrides: Overrides) -> Overrides:
    """Mark the sampling that `--chunk-frames` replaces. What users set themselves is used or refused instead."""
    if "chunk_frames" in overrides:
        return overrides
    return overrides | {"for_whole_videos": _with_implied_attention(overrides).keys() & WHOLE_VIDEO_SAMPLING}


def _without_presets_sampling_if_causal(merged: Overrides) -> Overrides:
    of_presets = merged.get("for_whole_videos", set())
    if of_presets and "chunk_frames" not in merged:
        return merged
    return {name: value for name, value in merged.items() if name not in (*of_presets, "for_whole_videos")}


def fixed_window(overrides: Overrides) -> Overrides:
    """Replace `--window auto`, for benchmarks and plans: they have no real attention to choose windows from."""
    automatic = overrides.get("attention") == "sta" and overrides.get("window", "auto") == "auto"
    if not automatic or "mask_strategy_file_path" in overrides:
        return overrides
    notice(
        "--window auto depends on the weights and the prompt. Assuming 3,3,3; pass --window or a saved strategy for "
        "another."
    )
    return merge(overrides, {"window": (3, 3, 3)})
