"""Downloads from the Hub: only the files that we load, and only after their size is told and known to fit."""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from huggingface_hub import hf_hub_download, model_info, snapshot_download
from huggingface_hub.file_download import DryRunFileInfo

from fastvideo_cli.messages import InputError, notice
from fastvideo_cli.models.checkpoint import WEIGHTED, Checkpoint, component_classes, literal, read_json

WEIGHT_STEMS = ("diffusion_pytorch_model", "model")
SMALL_PART_SUFFIXES = (".json", ".txt", ".model", ".jinja")  # configs, vocabularies and chat templates


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 10**9 else f"{count / 1e6:.1f} MB"


def _announce_and_check_space(source: str, files: Sequence[DryRunFileInfo]) -> None:
    missing = [file for file in files if file.will_download]
    if not missing:
        return
    needed = sum(file.file_size or 0 for file in missing)
    cache = next(folder for folder in Path(missing[0].local_path).parents if folder.is_dir())
    free = shutil.disk_usage(cache).free
    if needed > free:
        raise InputError(
            f"{source} needs a download of {_size(needed)}, and {_size(free)} are free at {cache}. Free some space, "
            "or set HF_HUB_CACHE to a folder on a larger disk."
        )
    notice(f"Downloading {_size(needed)} of {source}, in {len(missing)} file(s). {_size(free)} are free.")


def _weight_files(checkpoint: Checkpoint, part: str, listed: Collection[str]) -> list[str]:
    """The one copy that the loader reads: not a variant such as fp16, and not a pickle."""
    for stem in WEIGHT_STEMS:
        if (index := f"{part}/{stem}.safetensors.index.json") in listed:
            path = hf_hub_download(checkpoint.source, index, revision=checkpoint.revision)
            shards = set(read_json(Path(path)).get("weight_map", {}).values())
            return [f"{part}/{shard}" for shard in sorted(shards)]
        if (single := f"{part}/{stem}.safetensors") in listed:
            return [single]
    raise InputError(f"{checkpoint.source} has no safetensors weights in {part}/. Pickles are never loaded.")


def fetch_model(checkpoint: Checkpoint, replaced: Collection[str]) -> None:
    """The files of each part that model_index.json names, but for the weights of the `replaced` parts."""
    source, revision = checkpoint.source, checkpoint.revision
    # Without a network this fails at once, where `list_repo_files` keeps trying for 20 seconds.
    listed = [file.rfilename for file in model_info(source, revision=revision).siblings or ()]
    small_files, weights = [], []
    for part in component_classes(checkpoint.configs["model_index"]):
        if not part.startswith(WEIGHTED):
            inside = [name for name in listed if PurePosixPath(name).parent == PurePosixPath(part)]
            small_files += [name for name in inside if name.endswith(SMALL_PART_SUFFIXES)]
        elif part not in replaced:
            weights += _weight_files(checkpoint, part, listed)

    wanted = snapshot_download(source, revision=revision, allow_patterns=literal(small_files + weights), dry_run=True)
    _announce_and_check_space(source, wanted)
    # The weights come last, so that offline a model with all its weights is known to be whole.
    for names in (small_files, weights):
        snapshot_download(source, revision=revision, allow_patterns=literal(names))


def fetch_file(repository: str, name: str, revision: str | None) -> Path:
    """A LoRA or a transformer's single file."""
    file = hf_hub_download(repository, name, revision=revision, dry_run=True)
    _announce_and_check_space(f"{repository}/{name}", [file])
    return Path(hf_hub_download(repository, name, revision=revision))
