"""FastVideo's settings as ours, and pointers from xDiT's."""

from collections.abc import Iterable, Iterator

from fastvideo_cli.messages import notice
from fastvideo_cli.settings.documents import Entry, Pairs, canonical

SECTIONS = {
    *("generator", "engine", "parallelism", "offload", "compile", "pipeline", "experimental", "components"),
    *("request", "inputs", "sampling", "output"),
}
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
INSTEAD = {
    "tp_size": "ranks share the sequence, and only the first runs the text encoder",
    **{
        f"offload.{part}": _OFFLOAD
        for part in ("dit", "dit_layerwise", "vae", "text_encoder", "image_encoder", "pin_cpu_memory")
    },
    **{f"{part}_cpu_offload": _OFFLOAD for part in ("dit", "vae", "text_encoder", "image_encoder", "use")},
    **dict.fromkeys(("pin_cpu_memory", "dit_layerwise_offload"), _OFFLOAD),
    **dict.fromkeys(("hsdp_shard_dim", "hsdp_replicate_dim"), "--shard-weights divides the weights over --sp-size"),
    **dict.fromkeys(("distributed_executor_backend", "execution_backend"), "ranks are torch.distributed processes"),
    **dict.fromkeys(("vae_sp", "vae_tiling"), "decoding is shared among the ranks, in tiles where it must be"),
    "dist_timeout": "--timeout says when a rank counts as hung",
    "workload_type": "the model and --image-path decide between text and image input",
}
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
    if any(key == "vae_decode_precision" and value is not None for key, value, _ in flat):
        outranked = "vae_precision"  # which then concerns only FastVideo's encoder
        if any(entry.key == outranked for entry in flat):
            notice("FastVideo's vae_precision is not needed here: vae_decode_precision sets --vae-dtype.")
    else:
        outranked = "vae_decode_precision"
    for key, value, place in flat:
        if key != outranked:
            yield Entry(RENAMED.get(key, key), value, place)


def _flatten(entries: Iterable[Entry], source: str) -> Iterator[Entry]:
    for key, value, place in entries:
        *sections, leaf = map(canonical, key.split("."))
        name = next(n for n in (".".join([*sections[-1:], leaf]), leaf) if n in INSTEAD or n in RENAMED or n == leaf)
        if not SECTIONS.issuperset(sections):
            yield Entry(key, value, place)
        elif leaf in SECTIONS and (isinstance(value, Pairs) or (value is None and leaf not in ("offload", "compile"))):
            yield from _flatten((pair.entry(source, f"{key}.") for pair in value or ()), source)
        elif name in INSTEAD:
            notice(f"FastVideo's {name.partition('.')[0]} is not needed here: {INSTEAD[name]}.")
        elif name == "dmd_denoising_steps" and value is not None:
            yield from (Entry("timesteps", value, place), Entry("scheduler", "dmd", place))
        elif not (name == "sp_size" and value == "-1"):  # which leaves the choice to the runner
            yield Entry(name, value, place)
