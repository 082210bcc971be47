"""From overrides to full settings for one model. It refuses what cannot work, and reads no file."""

from math import sqrt

from fastvideo_cli.jobs.causal import in_whole_chunks, with_causal_defaults
from fastvideo_cli.jobs.footage import with_footage_defaults
from fastvideo_cli.jobs.resolve_attention import resolve_attention
from fastvideo_cli.messages import InputError, flag, notice, times
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.layout import choose_layout, count_ranks
from fastvideo_cli.settings.corrections import correction
from fastvideo_cli.settings.overrides import NOT_SETTINGS, Overrides, uses_stale_kv
from fastvideo_cli.settings.schema import Settings
from fastvideo_cli.settings.values import frames_of_seconds

MAX_SIDE = 8192
MAX_FRAMES = 4097  # that are made at once
MAX_VIDEO_PIXELS = 1 << 34
# Past these, the first noise level is 0 / 0 in fp32, or equals the second.
MIN_FLOW_SHIFT = 1e-6
MAX_FLOW_SHIFT_TIMES_STEPS = 2e5
# These apply only to a family that has a default for them.
MODEL_SPECIFIC = (
    "guidance_schedule",
    "guidance_scale_2",
    "boundary_ratio",
    "embedded_cfg_scale",
    "decode_timestep",
    "decode_noise_scale",
    "audio_guidance_scale",
    "modality_scale",
    "stg_scale",
    "stg_block",
    "guidance_rescale",
)


def _default_dtypes(overrides: Overrides, device: str) -> Overrides:
    """`--dtype` applies to every component, so it overrules all of the `gpu_dtypes` of the model's preset."""
    if device == "cpu":
        return {"dtype": "fp32"}
    preset_dtypes = {name: value for name, value in overrides.get("gpu_dtypes", {}).items() if name not in overrides}
    if "dtype" in overrides or not preset_dtypes:
        return {"dtype": "bf16"}
    notice(correction(preset_dtypes, {"dtype": "bf16"}))
    return {"dtype": "bf16"} | preset_dtypes


def resolve_machine(overrides: Overrides) -> Overrides:
    """Fill in what needs no knowledge of the model: the device, the dtypes and the number of ranks."""
    if "model_path" not in overrides:
        raise InputError("There is no model. Give --model-path, or a preset: `--config demo` needs no download.")
    device = overrides.get("device", "auto")
    if device == "auto":
        device = devices.default_device()
    return _default_dtypes(overrides, device) | overrides | {"device": device, "num_gpus": count_ranks(overrides)}


def resolve_layout(overrides: Overrides, family: Family) -> Overrides:
    """Fill in the parallel degrees."""
    wanted = with_causal_defaults(overrides, family)
    guided = wanted.get("guidance_scale", family.defaults["guidance_scale"]) > 1
    if uses_stale_kv(overrides) and overrides.get("ring_degree", 1) == 1:
        raise InputError(
            f"--kv-exchange {overrides['kv_exchange']} concerns a ring, so it needs --ring-degree above 1."
        )
    shard_weights = overrides.get("shard_weights")
    # Weights are sharded within one CFG branch's ranks, so CFG parallelism would double each rank's share.
    defaults = {"cfg_parallel": False} if shard_weights or not family.suits_cfg_parallel else {}
    layout = choose_layout(defaults | wanted, family.heads, guided)
    if shard_weights and layout.sp_size == 1:
        raise InputError("--shard-weights divides the weights among the ranks of --sp-size, and that is 1.")
    if shard_weights and overrides.get("offload") == "block":
        raise InputError("--shard-weights cannot be combined with --offload block. Drop one of them.")
    return overrides | layout._asdict()


def shift_key(family: Family) -> str | None:
    """What the scheduler calls its flow shift, if it has a fixed one."""
    config = family.scheduler
    if config.get("use_dynamic_shifting"):
        return None
    if config.get("use_flow_sigmas"):
        return "flow_shift"
    return "shift" if "shift" in config else None


def _check_scheduler(overrides: Overrides, family: Family) -> None:
    scheduler = overrides.get("scheduler")
    is_flow_matching = shift_key(family) or family.scheduler.get("use_dynamic_shifting")
    if not is_flow_matching and ("timesteps" in overrides or scheduler not in (None, "dpm")):
        asked = "--timesteps" if "timesteps" in overrides else f"--scheduler {scheduler}"
        raise InputError(f"{asked} is for flow-matching models, and this {family.name} model is not one.")
    if scheduler and scheduler not in family.schedulers:
        raise InputError(
            f"--scheduler {scheduler} does not apply to {family.name}, which takes own, {', '.join(family.schedulers)}."
        )


def _check_model_specific(overrides: Overrides, family: Family) -> None:
    for name in MODEL_SPECIFIC:
        # The declared default is allowed, since the record of any other model holds it.
        default = Settings.model_fields[name].default
        is_off = name == "guidance_rescale" and not overrides.get(name)  # FastVideo's configs hold it for any model
        if not is_off and overrides.get(name, default) != default and name not in family.defaults:
            raise InputError(f"{flag(name)} does not apply to this {family.name} model.")


def _check_second_guidance(values: Overrides) -> None:
    first = values["guidance_scale"]
    second = values.get("guidance_scale_2")
    if first <= 1 and second not in (None, 1, first):
        raise InputError(
            "--guidance-scale-2 needs --guidance-scale above 1: the pipeline guides both experts or neither."
        )


def _resolve_timesteps(overrides: Overrides, family: Family) -> Overrides:
    steps = len(overrides["timesteps"])
    if "flow_shift" in overrides or overrides.get("num_inference_steps", steps) != steps:
        raise InputError(
            f"--timesteps fixes {steps} steps, so --flow-shift or another --num-inference-steps has no meaning."
        )
    scheduler = "unipc" if family.scheduler["_class_name"].startswith("UniPC") else "euler"
    return {"scheduler": scheduler} | family.defaults | overrides | {"num_inference_steps": steps}


def _check_flow_shift(shift: float, steps: int) -> None:
    largest = MAX_FLOW_SHIFT_TIMES_STEPS / steps
    if not MIN_FLOW_SHIFT <= shift <= largest:
        raise InputError(
            f"--flow-shift {shift:g} gives no usable noise levels. For {steps} steps it must lie between "
            f"{MIN_FLOW_SHIFT:g} and {largest:g}; most models take 3 to 17."
        )


def _resolve_flow_shift(values: Overrides, family: Family) -> Overrides:
    if key := shift_key(family):
        _check_flow_shift(values.get("flow_shift", 1), values["num_inference_steps"])
        return {"flow_shift": family.scheduler.get(key)} | values
    if "flow_shift" in values:
        raise InputError(
            f"--flow-shift does not apply: this model's {family.scheduler['_class_name']} has no fixed shift."
        )
    return values


def _resolve_sampling(overrides: Overrides, family: Family) -> Overrides:
    """Fill in the family's defaults, and the timesteps or the flow shift."""
    _check_model_specific(overrides, family)
    if overrides.get("scheduler") == "own":
        overrides = {name: value for name, value in overrides.items() if name != "scheduler"}
    if overrides.get("guidance_scale", family.defaults["guidance_scale"]) <= 1:
        overrides = {**family.unguided_defaults, **overrides}
    values = family.defaults | overrides
    _check_second_guidance(values)
    _check_scheduler(overrides, family)
    if overrides.get("timesteps"):
        return _resolve_timesteps(overrides, family)
    return _resolve_flow_shift(values, family)


def _check_weights(overrides: Overrides, family: Family) -> None:
    if overrides.get("weight_dtype") == "fp8" and overrides.get("linear_precision") == "int8":
        raise InputError("--linear-precision int8 holds the weights in int8, so drop --weight-dtype fp8.")
    _check_has_second_expert("transformer_path_2", overrides, family)
    check_loras(overrides, family)


def _check_has_second_expert(name: str, overrides: Overrides, family: Family) -> None:
    if overrides.get(name) and "transformer_2" not in family.configs:
        raise InputError(f"{flag(name)} is for a second expert, and this model has one transformer.")


def check_loras(overrides: Overrides, family: Family) -> None:
    _check_has_second_expert("lora_path_2", overrides, family)
    for path_setting, scale_setting in (("lora_path", "lora_scale"), ("lora_path_2", "lora_scale_2")):
        paths = overrides.get(path_setting, ())
        scales = overrides.get(scale_setting)
        if scales is not None and len(scales) != len(paths):
            raise InputError(
                f"There are {len(paths)} of {flag(path_setting)} and {len(scales)} of {flag(scale_setting)}. "
                "Give each LoRA a scale, or none."
            )


def _round_to_multiple(value: float, multiple: int) -> int:
    return int(value / multiple + 0.5) * multiple


def _round_side(pixels: float, family: Family) -> int:
    return max(family.size_multiple, _round_to_multiple(pixels, family.size_multiple))


def _default_size(overrides: Overrides, family: Family) -> tuple[int, int]:
    return overrides.get("preset_size") or (family.defaults["height"], family.defaults["width"])


def _height_for_aspect(overrides: Overrides, default_area: int, aspect: float) -> float:
    if overrides.get("height"):
        return overrides["height"]
    if "width" in overrides:
        return overrides["width"] / aspect
    return sqrt(default_area / aspect)


def size_at_equal_area(overrides: Overrides, family: Family, aspect: float | None) -> tuple[int, int]:
    """Height and width. A side that is not set follows from the default size and the image's `aspect` (w / h)."""
    if family.fixed_size:
        return family.fixed_size
    default_height, default_width = _default_size(overrides, family)
    if aspect:
        height = _height_for_aspect(overrides, default_height * default_width, aspect)
        width = overrides.get("width") or height * aspect
    else:
        height = overrides.get("height") or default_height
        width = overrides.get("width") or default_width
    return _round_side(height, family), _round_side(width, family)


def _size_at_short_side(overrides: Overrides, family: Family, aspect: float) -> tuple[int, int]:
    """Height and width. The default's short side stays, and the long one follows the image, up to the default's."""
    short_side, max_long_side = sorted(_default_size(overrides, family))
    elongation = max(aspect, 1 / aspect)
    long_side = min(max_long_side, _round_to_multiple(short_side * elongation, family.size_multiple))
    return (short_side, long_side) if aspect >= 1 else (long_side, short_side)


def _requested_frames(values: Overrides) -> int:
    if "seconds" in values:
        return frames_of_seconds(values["seconds"], values["fps"], values.get("segments", 1))
    return values["num_frames"]


def _resolve_size(overrides: Overrides, family: Family, aspect: float | None) -> Overrides:
    sets_a_side = "height" in overrides or "width" in overrides
    if aspect and family.keeps_short_side and not sets_a_side:
        height, width = _size_at_short_side(overrides, family, aspect)
    else:
        height, width = size_at_equal_area(overrides, family, aspect)
    requested_frames = _requested_frames(family.defaults | overrides)
    if chunk_frames := overrides.get("chunk_frames"):
        frames = in_whole_chunks(requested_frames, chunk_frames, family)
        _check_limits(height, width, frames=in_whole_chunks(1, chunk_frames, family))
    else:
        frames = family.frame_counts(from_video="video_path" in overrides).nearest(requested_frames)
        _check_limits(height, width, frames)
    return {"height": height, "width": width, "num_frames": frames}


def _check_limits(height: int, width: int, frames: int) -> None:
    """Of what is made at once."""
    if frames > MAX_FRAMES:
        raise InputError(f"--num-frames is {frames}, and the limit is {MAX_FRAMES}. Only a causal video has none.")
    if height * width * frames > MAX_VIDEO_PIXELS or max(height, width) > MAX_SIDE:
        raise InputError(
            f"{times(height, width, frames)} is over the limits: {MAX_SIDE} pixels a side, and "
            f"{MAX_VIDEO_PIXELS:,} in all."
        )


def _check_grid(settings: Settings, family: Family) -> None:
    grid = family.grid(settings)
    if any(size > limit for size, limit in zip(grid, family.largest_grid)):
        raise InputError(
            f"This size needs {times(*grid)} tokens (time, height, width), and the model's "
            f"positions cover {times(*family.largest_grid)}."
        )


def resolve(overrides: Overrides, family: Family, aspect: float | None = None) -> Settings:
    """`overrides` has been through `resolve_machine` and `resolve_layout`."""
    _check_weights(overrides, family)
    overrides = family.corrected_defaults(overrides.get("dtype", "")) | overrides
    overrides = with_causal_defaults(overrides, family)
    overrides = with_footage_defaults(overrides, family)
    values = resolve_attention(overrides, family)
    values = _resolve_sampling(values, family)
    values |= _resolve_size(overrides, family, aspect)
    settings = Settings(**{name: value for name, value in values.items() if name not in NOT_SETTINGS})
    _check_grid(settings, family)
    family.check(settings)
    return settings
