"""Put a stock pipeline on our attention path. Only the instance changes, through hooks and processors."""

from typing import Any

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.attention.position import Clock
from fastvideo_cli.denoise.hooks import Call, Proceed, after, around, before
from fastvideo_cli.denoise.step_cache import StepCache
from fastvideo_cli.jobs.backend import pick_backend
from fastvideo_cli.jobs.job import with_strategy
from fastvideo_cli.jobs.resolve import resolve_attention, resolve_layout
from fastvideo_cli.messages import InputError
from fastvideo_cli.models import detect
from fastvideo_cli.models.family import EXPERTS, Family
from fastvideo_cli.parallel.mesh import Mesh, init_mesh
from fastvideo_cli.settings.overrides import merge, read_keywords
from fastvideo_cli.settings.schema import Acceleration

# These need the prompt or the loading of the weights, which the caller of `accelerate_pipeline` owns.
NEEDS_GENERATOR = {"cfg_parallel", "shard_weights", "dp_size"}


def new_path(pipe: Any, family: Family, mesh: Mesh) -> AttentionPath:
    return AttentionPath(mesh, Clock(pipe), family.layers, family.heads, family.linear_attention)


def route_attention(transformer: Any, family: Family, path: AttentionPath) -> None:
    processor = family.processor(path)
    for layer, block in enumerate(family.blocks(transformer)):
        attn = getattr(block, family.self_attention)
        attn.set_processor(processor)
        path.layers[attn] = layer


def shard_tokens(transformer: Any, family: Family, path: AttentionPath) -> None:
    family.shard(transformer, path)
    before(
        family.blocks(transformer)[0], lambda call: call.update(hidden_states=path.tokens.shard(call["hidden_states"]))
    )
    after(transformer.proj_out, lambda output: path.tokens.gather(output))


def follow_calls(transformer: Any, family: Family, path: AttentionPath) -> None:
    """Apply this last: every other wrapper relies on it for the step and the branch."""

    def follow(proceed: Proceed, call: Call) -> Any:
        path.begin_call(transformer, family.grid_of_call(call))
        output = proceed(call)
        path.others.finish()
        return output

    around(transformer, follow)


def _family_of(pipe: Any) -> Family:
    configs = {
        name: {**part.config, "_class_name": type(part).__name__}
        for name in (*EXPERTS, "vae", "scheduler", "guider")
        if (part := getattr(pipe, name, None)) is not None
    }
    index = {**getattr(pipe, "config", {}), "_class_name": type(pipe).__name__}
    return detect(configs | {"model_index": index}, "The pipeline")


def accelerate_pipeline(pipe: Any, **settings: Any) -> Any:
    """Change a loaded diffusers pipeline in place, and return it. Calling again changes the attention settings.

    It takes the attention and parallel settings. Under torchrun, put the pipeline on this rank's device first,
    and call it on every rank with the same arguments and an equally seeded generator.
    """
    overrides = merge(read_keywords(settings))
    taken = [name for name in Acceleration.model_fields if name not in NEEDS_GENERATOR]
    if others := sorted(name for name, value in overrides.items() if name not in taken and value is not False):
        raise InputError(f"accelerate_pipeline takes {', '.join(taken)}; not {', '.join(others)}. Use VideoGenerator.")
    family, device = _family_of(pipe), pipe._execution_device
    path = getattr(pipe, "_fastvideo_path", None)
    layout = path.settings.model_dump(include={"num_gpus", "sp_size", "ring_degree"}) if path else {}
    if changed := [name for name in layout if overrides.get(name, layout[name]) != layout[name]]:
        raise InputError(f"This pipeline is already accelerated, with another {changed[0]}. Load it again.")
    overrides, strategy, _ = with_strategy(overrides, family)
    overrides = resolve_attention(resolve_layout(overrides | layout | {"cfg_parallel": False}, family), family)
    chosen = Acceleration(**{name: value for name, value in overrides.items() if name in taken})
    backend = pick_backend(chosen, family, device, pipe.transformer.dtype)
    if path is None:
        path = pipe._fastvideo_path = new_path(pipe, family, init_mesh(device, chosen))
        cache = StepCache(family, path)
        for transformer in filter(None, (getattr(pipe, name, None) for name in EXPERTS)):
            route_attention(transformer, family, path)
            shard_tokens(transformer, family, path)
            cache.attach(transformer)
            follow_calls(transformer, family, path)
    path.configure(chosen, strategy, backend)
    return pipe
