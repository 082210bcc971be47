"""Find a model, in a folder or on the Hub, and read its configs without its weights."""

import glob
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, snapshot_download

from fastvideo_cli.messages import InputError, RunError
from fastvideo_cli.models.causal_wan import with_stock_classes
from fastvideo_cli.models.component import Component
from fastvideo_cli.models.family import Configs
from fastvideo_cli.models.stepvideo import layout as stepvideo
from fastvideo_cli.settings.documents import MAX_CONFIG_BYTES, parse_json, read_text
from fastvideo_cli.settings.sources import CONFIGS, known_models

CONFIG_FILES = {"scheduler": "scheduler_config.json", "guider": "guider_config.json"}
# Components by the beginnings of their names, which may go on with a number.
TEXT_ENCODERS = ("text_encoder", "connectors")
ENCODERS = (*TEXT_ENCODERS, "image_encoder")
SOUND_DECODERS = ("audio_vae", "vocoder")
WEIGHTED = ("transformer", "vae", *ENCODERS, *SOUND_DECODERS)
# LTX-2's, which rewrite the prompt, choose the length or belong to its other pipelines.
UNUSED = ("processor", "prompt_enhancer", "duration_head", "diffusion_decoder", "latent_upsampler", "transformer_full")
LIBRARIES = {"diffusers": "diffusers", "transformers": "transformers", "ltx2": "diffusers.pipelines.ltx2"}
LAYOUT_HINT = "It must be in diffusers' layout, with a model_index.json; on the Hub, such ids often end in -Diffusers."


class Unreachable(InputError):
    """The Hub cannot be reached, and its cache lacks the model."""


class HubDown(Unreachable, RunError):
    """That is not the user's doing, so the same command may work later."""


@dataclass(frozen=True)
class Checkpoint:
    source: str  # as the user gave it
    configs: Configs
    folder: Path | None  # None where only the configs that we ship are known
    revision: str | None = None  # set for a model from the Hub


def components_of(index: Mapping[str, Any]) -> Mapping[str, Component]:
    """By their names in the pipeline. In diffusers' layout, each has a folder of that name."""
    if index.get("_class_name") == stepvideo.PIPELINE:
        return stepvideo.COMPONENTS
    components = {}
    for name, entry in index.items():
        if isinstance(entry, list | tuple) and len(entry) == 2 and entry[0] and name not in UNUSED:
            config_file = "config.json" if name.startswith(WEIGHTED) else CONFIG_FILES.get(name)
            components[name] = Component(entry[0], entry[1], name, config_file)
    return components


def read_json(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path, MAX_CONFIG_BYTES), path)
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def hub_error(source: str, error: Exception) -> InputError:
    if isinstance(error, InputError):
        return error
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{source} is gated. Accept its licence on its Hub page, then sign in with `hf auth login`.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return InputError(
            f"{source} is no folder here and no model on the Hub. For a private model, run `hf auth login`."
        )
    if isinstance(error, errors.RemoteEntryNotFoundError | errors.RevisionNotFoundError):
        return InputError(f"{source} is not on the Hub: its repository lacks that file or revision.")
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    kind = Unreachable if constants.HF_HUB_OFFLINE else HubDown
    return kind(f"{source} is not complete on this machine, and could not be fetched from the Hub: {reason}")


def literal(files: Iterable[str]) -> list[str]:
    """As patterns for the Hub's client that match just these files."""
    return [glob.escape(file) for file in files]


def _config_files(index: Mapping[str, object]) -> dict[str, str]:
    """By component, for those that a family reads."""
    parts = components_of(index).items()
    return {name: f"{part.folder}/{part.config_file}" for name, part in parts if part.config_file}


def _with_loadable_classes(configs: Configs) -> Configs:
    """In place of those that only the model's own runner has."""
    return stepvideo.with_ported_classes(with_stock_classes(configs))


def _fetch_configs(source: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise InputError(f"The model {source} does not exist. Give a diffusers folder, a Hub id (owner/name), or demo.")
    try:
        folder = Path(snapshot_download(source, allow_patterns=["model_index.json"]))
        index = folder / "model_index.json"
        files = _config_files(read_json(index)) if index.is_file() else {}
        if missing := [file for file in files.values() if not (folder / file).exists()]:
            snapshot_download(source, revision=folder.name, allow_patterns=literal(missing))
        return folder
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        raise hub_error(source, error) from None


def open_checkpoint(source: str) -> Checkpoint:
    local = source == "demo" or Path(source).exists()
    folder = CONFIGS / "demo-model" if source == "demo" else Path(source) if local else _fetch_configs(source)
    return _read_checkpoint(source, folder, revision=None if local else folder.name)


def cached_checkpoint(source: str) -> Checkpoint | None:
    """Return a model of the Hub if its configs are in the cache. The Hub is not asked."""
    try:
        folder = Path(snapshot_download(source, allow_patterns=["model_index.json"], local_files_only=True))
        return _read_checkpoint(source, folder, revision=folder.name)
    except (OSError, ValueError):
        return None


def _read_checkpoint(source: str, folder: Path, revision: str | None) -> Checkpoint:
    if not (folder / "model_index.json").is_file():
        raise InputError(f"{source} is not a whole model. {LAYOUT_HINT}")
    configs = {"model_index": read_json(folder / "model_index.json")}
    for name, file in _config_files(configs["model_index"]).items():
        configs[name] = read_json(folder / file)
    return Checkpoint(source, _with_loadable_classes(configs), folder, revision)


def shipped_checkpoint(source: str) -> Checkpoint | None:
    """A preset's model as far as it is known offline."""
    configs = known_models().get(source.lower(), {}).get("configs")
    return Checkpoint(source, stepvideo.with_ported_classes(configs), None) if configs else None
