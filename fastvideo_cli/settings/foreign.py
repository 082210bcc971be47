"""Other tools' setting names: FastVideo's are translated to ours, and xDiT's get a hint."""

from collections.abc import Iterable, Iterator

from fastvideo_cli.messages import notice
from fastvideo_cli.settings.documents import Entry, Pairs, canonical

# The sections of FastVideo's nested configs.
SECTIONS = {
    *("generator", "engine", "parallelism", "offload", "compile", "pipeline", "experimental", "components"),
    *("request", "inputs", "sampling", "output"),
}
SECTIONS_THAT_ARE_SETTINGS = ("offload", "compile")
RENAMED = {
    "prompt_path": "prompt_txt",
    "output_video_name": "output_name",
    "dit_precision": "dtype",
    "precision": "dtype",
    "vae_precision": "vae_dtype",
    "vae_decode_precision": "vae_dtype",
    "enable_torch_compile": "compile",
    "compile.enabled": "compile",
    "use_fsdp_inference": "shard_weights",
}
_OFFLOAD = "--offload auto chooses from the free memory"
# Keys that concern only FastVideo's engine, and what we do instead. Any other unknown key is an error.
NOT_NEEDED = {
    "tp_size": "ranks share the sequence, and only the first runs the text encoder",
    "offload.dit": _OFFLOAD,
    "offload.dit_layerwise": _OFFLOAD,
    "offload.vae": _OFFLOAD,
    "offload.text_encoder": _OFFLOAD,
    "offload.image_encoder": _OFFLOAD,
    "offload.pin_cpu_memory": _OFFLOAD,
    "dit_cpu_offload": _OFFLOAD,
    "vae_cpu_offload": _OFFLOAD,
    "text_encoder_cpu_offload": _OFFLOAD,
    "image_encoder_cpu_offload": _OFFLOAD,
    "use_cpu_offload": _OFFLOAD,
    "pin_cpu_memory": _OFFLOAD,
    "dit_layerwise_offload": _OFFLOAD,
    **dict.fromkeys(("hsdp_shard_dim", "hsdp_replicate_dim"), "--shard-weights divides the weights over --sp-size"),
    **dict.fromkeys(("distributed_executor_backend", "execution_backend"), "ranks are torch.distributed processes"),
    **dict.fromkeys(("vae_sp", "vae_tiling"), "decoding is shared among the ranks, in tiles where it must be"),
    "dist_timeout": "--timeout says when a rank counts as hung",
    "workload_type": "the model and --image-path decide between text and image input",
}
# xDiT's names are refused, with the flag to use.
XDIT = {
    "ulysses_degree": "--sp-size, which is Ulysses × ring",
    "use_cfg_parallel": "--cfg-parallel",
    "data_parallel_degree": "--dp-size",
    "pipefusion_parallel_degree": "--ring-degree with --kv-exchange stale, the nearest thing",
    "tensor_parallel_degree": "--sp-size with --shard-weights, the nearest thing",
    "use_fsdp": "--shard-weights",
    "use_torch_compile": "--compile",
    "use_teacache": "--cache-threshold",
    "use_fbcache": "--cache-threshold",
    "enable_model_cpu_offload": "--offload model",
    "enable_sequential_cpu_offload": "--offload block",
    "model": "--model-path",
}


def translate(entries: Iterable[Entry], source: str = "") -> Iterator[Entry]:
    """Flatten sections and dotted keys, and give FastVideo's keys our names. Ours pass through."""
    flat = list(_flatten(entries, source))
    for key, value, place in _with_one_vae_precision(flat):
        yield Entry(RENAMED.get(key, key), value, place)


def _with_one_vae_precision(entries: list[Entry]) -> list[Entry]:
    """Two keys map to `vae_dtype`. Beside `vae_decode_precision`, `vae_precision` concerns only FastVideo's encoder."""
    has_decode_precision = any(entry.key == "vae_decode_precision" and entry.value is not None for entry in entries)
    if has_decode_precision and any(entry.key == "vae_precision" for entry in entries):
        notice("FastVideo's vae_precision is not needed here: vae_decode_precision sets --vae-dtype.")
    ignored = "vae_precision" if has_decode_precision else "vae_decode_precision"
    return [entry for entry in entries if entry.key != ignored]


def _is_section(name: str, value: object) -> bool:
    if value is None:  # an empty section, or a setting that is reset
        return name in SECTIONS and name not in SECTIONS_THAT_ARE_SETTINGS
    return name in SECTIONS and isinstance(value, Pairs)


def _flat_name(sections: list[str], leaf: str) -> str:
    """The innermost section is kept only where the tables need it, as in `compile.enabled`."""
    qualified = f"{sections[-1]}.{leaf}" if sections else leaf
    return qualified if qualified in NOT_NEEDED or qualified in RENAMED else leaf


def _flatten(entries: Iterable[Entry], source: str) -> Iterator[Entry]:
    for key, value, place in entries:
        *sections, leaf = map(canonical, key.split("."))
        name = _flat_name(sections, leaf)
        if not SECTIONS.issuperset(sections):
            yield Entry(key, value, place)  # to be refused as an unknown setting
        elif _is_section(leaf, value):
            children = (pair.entry(source, prefix=f"{key}.") for pair in value or ())
            yield from _flatten(children, source)
        elif name in NOT_NEEDED:
            notice(f"FastVideo's {name.partition('.')[0]} is not needed here: {NOT_NEEDED[name]}.")
        elif name == "dmd_denoising_steps" and value is not None:
            yield Entry("timesteps", value, place)
            yield Entry("scheduler", "dmd", place)
        elif name == "sp_size" and value == "-1":
            continue  # FastVideo's way to leave the choice to the runner
        else:
            yield Entry(name, value, place)
