"""Where layers come from: presets, config files and records."""

import os
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from fastvideo_cli.messages import InputError, notice
from fastvideo_cli.settings.corrections import correction
from fastvideo_cli.settings.documents import Pairs, read_tree
from fastvideo_cli.settings.foreign import translate
from fastvideo_cli.settings.overrides import Overrides, merge, read_overrides
from fastvideo_cli.settings.recognise import KnownModel, recognise
from fastvideo_cli.settings.schema import Settings, incidental

CONFIGS = Path(str(files("fastvideo_cli.configs")))
RECORD_VERSION = 1
NO_PRESET = "none"  # as a config, it keeps the model from getting its own preset


def preset_files() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in (CONFIGS / "presets").glob("*.yaml")))


@cache
def known_models() -> dict[str, dict[str, Any]]:
    """By lower-case id: the model's exact preset, and the configs of its parts."""
    models = yaml.safe_load((CONFIGS / "models.yaml").read_bytes())
    return {name.lower(): model for name, model in models.items()}


def _record_settings(record: dict[str, Any], path: Path) -> Pairs:
    if record["format_version"] != str(RECORD_VERSION):
        raise InputError(
            f"{path} is a record of format {record['format_version']}, and this release reads format "
            f"{RECORD_VERSION}. Upgrade fastvideo-cli."
        )
    if not isinstance(record.get("settings"), Pairs):
        raise InputError(f"{path} has a format_version, as a record does, but no settings.")
    ignored = incidental(next((pair.value for pair in record["settings"] if pair.key == "kv_exchange"), None))
    return Pairs(pair for pair in record["settings"] if pair.key not in ignored)


def _later_settings(recorded: Overrides) -> Overrides:
    """The settings that a record is too old to hold. Their declared defaults do what its release did."""
    known = recorded.keys() | incidental(None)
    fields = Settings.model_fields
    return {name: field.default for name, field in fields.items() if name not in known and not field.is_required()}


def read_config(path: Path) -> Overrides:
    tree = read_tree(path)
    if "format_version" not in (top := {pair.key: pair.value for pair in tree}):
        return read_overrides(translate((pair.entry(path) for pair in tree), str(path)))
    inputs = (
        {pair.key: pair.value for pair in top["fingerprints"]} if isinstance(top.get("fingerprints"), Pairs) else {}
    )
    recorded = read_overrides(pair.entry(path) for pair in _record_settings(top, path))
    return _later_settings(recorded) | recorded | {"recorded_inputs": inputs}


def _read_preset(path: Path) -> Overrides:
    """A preset's size is a default, which an image may reshape."""
    layer = read_config(path)
    if "height" not in layer:
        return layer
    return layer | {"preset_size": (layer["height"], layer["width"]), "height": None, "width": None}


def _model_preset(model: KnownModel | None) -> Overrides:
    if model is None:
        return {}
    extras = {name: model[name] for name in ("gpu_dtypes", "former_defaults") if name in model}
    return _read_preset(preset_files()[model["preset"]]) | extras


def read_source(name: str | os.PathLike) -> Overrides:
    presets, path = preset_files(), Path(os.path.expanduser(name))
    if preset := presets.get(str(name).lower().replace("_", "-")):
        layer = _read_preset(preset)
        model = known_models().get(layer.get("model_path", "").lower())
        return layer | merge(_model_preset(model), layer)
    if not path.suffix.lower().endswith((".yaml", ".yml", ".json")) and not os.path.exists(path):
        nearest = get_close_matches(str(name).lower(), presets, n=1, cutoff=0)[0]
        raise InputError(
            f"{name} is neither a preset nor a file. The nearest preset is {nearest}; see `fastvideo presets`."
        )
    return read_config(path)


def _with_model_preset(layers: list[Overrides]) -> Overrides:
    """The layers, merged over the preset of the model that they name."""
    chosen = merge(*layers)
    source = chosen.get("model_path", "")
    model: KnownModel | None = known_models().get(source.lower())
    is_folder = os.path.isabs(source)
    if is_folder:
        model, likely_presets = recognise(Path(source), known_models())
        if likely_presets and "preset_size" not in chosen:
            options = " or ".join(f"--config {name}" for name in likely_presets)
            notice(f"{source} gets no preset, but has the shapes of a model with one. To use that, add {options}.")
    merged = merge(_model_preset(model), *layers)
    if model and (is_folder or model.get("new_preset")) and merged != chosen:
        notice(
            f"{source} now gets the preset {model['preset']}. For the earlier result, from the checkpoint's own "
            f"defaults, add --config {NO_PRESET}."
        )
    return merged


def _announce_corrections(merged: Overrides, layers: list[Overrides]) -> None:
    """Those of a preset's corrected values that no file or flag overrules."""
    overruled = {name for layer in layers if "former_defaults" not in layer for name in layer}
    former = {
        name: value
        for name, value in merged.get("former_defaults", {}).items()
        if name in merged and name not in overruled
    }
    if former:
        notice(correction({name: merged[name] for name in former}, former))


def gather(configs: str | os.PathLike | Sequence[str | os.PathLike], overrides: Overrides) -> Overrides:
    """A known model's preset < each config in turn < what was given directly. A record needs no preset."""
    names = [configs] if isinstance(configs, str | os.PathLike) else list(configs)
    sources = [name for name in names if str(name).lower() != NO_PRESET]
    layers = [*map(read_source, sources), overrides]
    has_record = any("recorded_inputs" in layer for layer in layers)
    merged = merge(*layers) if has_record or sources != names else _with_model_preset(layers)
    _announce_corrections(merged, layers)
    return merged
