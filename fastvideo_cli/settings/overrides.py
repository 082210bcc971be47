"""Overrides are the settings from one source: a preset, a file, or the flags. When merged, later sources win."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import eq
from typing import Any, NamedTuple

from fastvideo_cli.messages import notice

Overrides = dict[str, Any]  # by setting; None resets what an earlier source set

# Keys that overrides may hold beside settings.
NOT_SETTINGS = (
    "preset_size",  # a preset's height and width, which an input image may reshape
    "recorded_inputs",  # the fingerprints in a record that is used as a config
    "recorded_run",  # that record's `RecordedRun`
    "was_compiled",  # whether that record's video was
    "gpu_dtypes",  # from the model's entry in configs/models.yaml
    "former_defaults",  # likewise
    "add_on",  # an `AddOn`
    "seconds",  # which become frames once their rate is known
    "config_files",  # that the settings were read from, so that no output replaces one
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
    Rule("seconds", ("num_frames",)),
)
# These also drop settings from earlier sources, but may appear beside them in one source.
SUPERSEDES = {
    "mask_strategy_file_path": ("dense_steps",),
    "max_attention_error": ("window", "mask_strategy_file_path"),
    "timesteps": ("num_inference_steps", "flow_shift"),
    "num_frames": ("seconds",),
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


def active_rules(overrides: Overrides) -> list[Rule]:
    return [rule for rule in RULES if overrides.get(rule.name) is not None and rule.when(overrides[rule.name])]


def _with_implied_attention(overrides: Overrides) -> Overrides:
    kinds = [kind for name, kind in IMPLIED_ATTENTION.items() if overrides.get(name) is not None]
    return overrides | {"attention": kinds[0]} if kinds else overrides


def _superseded(overrides: Overrides, guidance_is_off: bool) -> set[str]:
    """The settings that `overrides` replaces, resets or makes meaningless in earlier sources."""
    names = set(overrides)
    for rule in active_rules(overrides):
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


def _names_another_model(earlier: Overrides, later: Overrides) -> bool:
    return "model_path" in earlier and "model_path" in later and earlier["model_path"] != later["model_path"]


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
        if _names_another_model(merged, values):
            dropped.add("revision")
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
