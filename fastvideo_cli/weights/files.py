"""Weight files: fetch them, check them, and read them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastvideo_cli.messages import InputError
from fastvideo_cli.models.checkpoint import WEIGHTED, Checkpoint, components_of, hub_error
from fastvideo_cli.models.component import Component
from fastvideo_cli.models.stepvideo.layout import PORTS
from fastvideo_cli.weights.hub import WEIGHT_STEMS, fetch_model, shard_names
from fastvideo_cli.weights.packed import QuantizedWeight
from fastvideo_cli.weights.pickled import read_pickled

if TYPE_CHECKING:
    from diffusers import ModelMixin
    from transformers import PreTrainedModel

StateDict = Mapping[str, Tensor | QuantizedWeight]


class Weights(NamedTuple):
    source: str  # the file or folder, for messages
    open: Callable[[], StateDict]  # maps the files, and reads nothing until a tensor is used


def download(checkpoint: Checkpoint, replaced: Collection[str]) -> None:
    """Without the weights of the `replaced` components. A failure is ignored if the cache has all that is needed."""
    if not checkpoint.revision:
        return
    try:
        fetch_model(checkpoint, replaced)
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        if not _is_complete(checkpoint, replaced):
            raise hub_error(checkpoint.source, error) from None


def _is_complete(checkpoint: Checkpoint, replaced: Collection[str]) -> bool:
    try:
        check_components(checkpoint, replaced)
    except InputError:
        return False
    return True


def weight_files(folder: Path) -> list[Path]:
    for stem in WEIGHT_STEMS:
        index = folder / f"{stem}.safetensors.index.json"
        if index.exists():
            return sorted({folder / shard for shard in shard_names(index)})
        single = folder / f"{stem}.safetensors"
        if single.exists():
            return [single]
    message = f"{folder} has no safetensors weights."
    if any(folder.glob("*.bin")):
        message += " Its .bin files are pickles, which are not read from a model's folder."
    raise InputError(message)


def check_tensor_file(path: Path) -> None:
    try:
        safe_open(path, "pt").keys()
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"The weight file {path} is missing, cut short or damaged; fetch it again. ({error})"
        ) from None


def check_components(checkpoint: Checkpoint, replaced: Collection[str]) -> None:
    assert checkpoint.folder
    for name, component in components_of(checkpoint.configs["model_index"]).items():
        if component.library not in ("diffusers", "transformers"):
            raise InputError(
                f"{checkpoint.source} wants its {name} from {component.library}. Code from a model is never run."
            )
        if component.folder is None:
            continue
        folder = checkpoint.folder / component.folder
        if not folder.is_dir():
            raise InputError(f"{checkpoint.source} lacks its folder {component.folder}/.")
        if component.weight_file:
            _map_tensors(folder / component.weight_file)
        elif name.startswith(WEIGHTED) and name not in replaced:
            for path in weight_files(folder):
                check_tensor_file(path)


def _map_tensors(path: Path) -> Mapping[str, Tensor]:
    if path.suffix != ".safetensors":
        return read_pickled(path)
    check_tensor_file(path)
    return MappedFiles([path])


def component_class(library: str, name: str) -> Any:
    """The library's, or our port of one that it lacks."""
    try:
        return getattr(import_module(PORTS.get(name, library)), name)
    except AttributeError:
        raise InputError(f"The model needs {name}, which this version of {library} lacks.") from None


def from_config(config: Mapping[str, Any]) -> Any:
    """A component in diffusers' manner. If it has weights, they are not trained."""
    return component_class("diffusers", config["_class_name"]).from_config(dict(config))


class MappedFiles(Mapping[str, Tensor]):
    """The tensors of several safetensors files, each made only when it is asked for.

    The loader reopens the files for each block, to release the pages that it has read. Making all of a model's
    tensors each time would take seconds.
    """

    def __init__(self, paths: list[Path]) -> None:
        self.file_of: dict[str, safe_open] = {}
        for path in paths:
            file = safe_open(path, "pt")
            self.file_of.update(dict.fromkeys(file.keys(), file))

    def __getitem__(self, name: str) -> Tensor:
        return self.file_of[name].get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.file_of)

    def __len__(self) -> int:
        return len(self.file_of)


def folder_weights(folder: Path) -> Weights:
    return Weights(str(folder), partial(MappedFiles, weight_files(folder)))


def load_model(
    component: Component, checkpoint: Checkpoint, config: Mapping[str, Any], dtype: torch.dtype, device: torch.device
) -> "ModelMixin | PreTrainedModel":
    """An encoder or a VAE."""
    assert checkpoint.folder and component.folder
    folder = checkpoint.folder / component.folder
    if not component.weight_file:
        return _load_pretrained(component.library, component.class_name, folder, dtype, device)
    path = folder / component.weight_file
    try:
        model = component_class(component.library, component.class_name).from_tensors(_map_tensors(path), config)
    except KeyError as name:
        raise InputError(f"The weights in {path} lack the tensor {name}.") from None
    except RuntimeError as error:
        raise InputError(f"The weights in {path} do not fit this model: {error}") from None
    return torch.nn.Module.to(model, device, dtype).eval().requires_grad_(False)


def _load_pretrained(
    library: str, name: str, folder: Path, dtype: torch.dtype, device: torch.device
) -> "ModelMixin | PreTrainedModel":
    """By its library's own loader."""
    # On a GPU, transformers would otherwise fetch kernels from the Hub and run them.
    options = {"use_kernels": False} if library == "transformers" else {}
    try:
        model, loading_info = component_class(library, name).from_pretrained(
            folder, dtype=dtype, device_map={"": device}, use_safetensors=True, output_loading_info=True, **options
        )
    except torch.OutOfMemoryError:
        raise
    except (ValueError, RuntimeError, OSError) as error:
        raise InputError(f"The weights in {folder} do not match its config.json: {error}") from None
    missing = sorted(loading_info["missing_keys"])
    if missing:
        raise InputError(f"The weights in {folder} lack {len(missing)} tensor(s), such as {missing[0]}.")
    return model.requires_grad_(False)


def load_small_component(library: str, name: str, folder: Path) -> object:
    """A tokenizer, a scheduler or the like."""
    cls = component_class(library, name)
    if issubclass(cls, torch.nn.Module) or name.startswith("AutoModel"):
        raise InputError(f"The model's {folder.name} is a {name}, which has no place in a supported pipeline.")
    if name.startswith("LlamaTokenizer") and (folder / "tokenizer.json").exists():
        # That class rebuilds any vocabulary as SentencePiece's, which garbles Llama 3's bytes (HunyuanVideo's).
        cls = component_class(library, "PreTrainedTokenizerFast")
    options = {"trust_remote_code": False} if library == "transformers" else {}
    try:
        return cls.from_pretrained(folder, **options)
    except Exception as error:  # each tokenizer's library has errors of its own
        raise InputError(f"{folder} cannot be loaded as a {name}: {error}") from None
