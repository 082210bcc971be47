"""Which known model a downloaded folder holds: by its place in the Hub's cache, its name, or its configs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fastvideo_cli.messages import InputError
from fastvideo_cli.settings.documents import MAX_CONFIG_BYTES, parse_json, read_text

KnownModel = Mapping[str, Any]  # an entry of configs/models.yaml
Config = Mapping[str, object]

SHAPE_FILES = {
    "model_index": "model_index.json",
    "transformer": "transformer/config.json",
    "transformer_2": "transformer_2/config.json",
    "vae": "vae/config.json",
}
# Models of one shape differ in these: 480p from 720p, and a distilled model from its teacher.
SAMPLING_FILES = {"scheduler": "scheduler/scheduler_config.json", "guider": "guider/guider_config.json"}


class Recognition(NamedTuple):
    model: KnownModel | None = None
    likely_presets: tuple[str, ...] = ()  # where the folder has known shapes, and no more can be told


def _read_config(path: Path) -> Config:
    """Empty if it cannot be read. Opening the model reports that."""
    try:
        config = parse_json(read_text(path, MAX_CONFIG_BYTES), path) if path.is_file() else {}
    except (InputError, OSError):
        return {}
    return config if isinstance(config, dict) else {}


def _fits(model: KnownModel, configs: Mapping[str, Config]) -> bool:
    """Each value that we ship is the folder's. A switch that is off may be missing from an older config."""
    return all(
        config.get(key, False) == value
        for part, config in configs.items()
        for key, value in model["configs"].get(part, {}).items()
    )


def _detail(model: KnownModel) -> int:
    return sum(len(model["configs"].get(part, ())) for part in SHAPE_FILES)


def _by_configs(folder: Path, shapes: Mapping[str, Config], models: list[KnownModel]) -> Recognition:
    fitting = [model for model in models if _fits(model, shapes)]
    # A variant fits its base model too, as Wan 2.2's experts fit Wan 2.1. The more detailed entry is the right one.
    most_detail = max(map(_detail, fitting), default=0)
    alike = {model["preset"]: model for model in fitting if _detail(model) == most_detail}
    sampling = {part: _read_config(folder / file) for part, file in SAMPLING_FILES.items()}
    same = [model for model in alike.values() if _fits(model, sampling)]
    return Recognition(same[0]) if len(same) == 1 else Recognition(likely_presets=tuple(alike))


def recognise(folder: Path, known: Mapping[str, KnownModel]) -> Recognition:
    """`known` is by lower-case Hub id."""
    repository = folder.parent.parent.name.lower()
    if folder.parent.name == "snapshots" and repository.startswith("models--"):
        return Recognition(known.get(repository.removeprefix("models--").replace("--", "/")))
    shapes = {part: _read_config(folder / file) for part, file in SHAPE_FILES.items()}
    pipeline = shapes["model_index"].get("_class_name")
    candidates = {
        hub_id: model
        for hub_id, model in known.items()
        if "configs" in model and model["configs"]["model_index"]["_class_name"] == pipeline
    }
    for hub_id, model in candidates.items():
        if folder.name.lower() == hub_id.partition("/")[2]:
            return Recognition(model)
    return _by_configs(folder, shapes, list(candidates.values()))
