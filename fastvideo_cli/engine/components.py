"""A model's parts on this rank, and the stock pipeline that drives them for one video."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fastvideo_cli.denoise.offload import Offload
from fastvideo_cli.jobs.dtypes import narrow_decoder
from fastvideo_cli.jobs.memory import component_dtype
from fastvideo_cli.models.checkpoint import WEIGHTED, Checkpoint, component_classes
from fastvideo_cli.models.family import Family
from fastvideo_cli.models.wan_decoder import speed_up_vae
from fastvideo_cli.parallel.devices import DTYPES
from fastvideo_cli.parallel.mesh import Mesh
from fastvideo_cli.settings.schema import Settings
from fastvideo_cli.weights.build import WeightSpec, build_transformer
from fastvideo_cli.weights.files import component_class, load_model, load_small_component

FIRST_RANK_ONLY = ("text_encoder", "tokenizer", "image_encoder", "image_processor")
Components = dict[str, Any]


def load_components(
    checkpoint: Checkpoint,
    family: Family,
    settings: Settings,
    weight_specs: dict[str, WeightSpec],
    mesh: Mesh,
    offload: Offload,
) -> Components:
    assert checkpoint.folder
    loaded: Components = {}
    for name, (library, kind) in component_classes(family.index).items():
        folder = checkpoint.folder / name
        if name.startswith(FIRST_RANK_ONLY) and mesh.replica.rank:
            loaded[name] = None
        elif name in weight_specs:
            loaded[name] = build_transformer(
                weight_specs[name], family, settings, mesh, offload.transformer_storage_device, offload.store
            )
        elif name.startswith(WEIGHTED):
            storage_device = mesh.device if name == "vae" else offload.encoder_storage_device
            loaded[name] = load_model(library, kind, folder, component_dtype(name, family, settings), storage_device)
        else:
            loaded[name] = load_small_component(library, kind, folder)
    narrow_decoder(loaded["vae"], family, settings)
    speed_up_vae(loaded["vae"])
    return loaded


def assemble(loaded: Components, family: Family, with_image: bool) -> Any:
    """A new pipeline for every video, so that nothing carries over from the last."""
    kind = component_class("diffusers", family.pipelines[-1 if with_image else 0])
    wanted = [name for name, p in inspect.signature(kind).parameters.items() if name in loaded or p.default is p.empty]
    pipe = kind(**{name: loaded.get(name) for name in wanted})
    pipe.set_progress_bar_config(disable=True)
    return pipe


def encode_prompts(pipe: Any, family: Family, settings: Settings, device: torch.device) -> dict[str, Tensor]:
    texts = {"": settings.prompt} | ({"negative_": settings.negative_prompt} if settings.guided else {})
    length = settings.max_sequence_length
    # Pipelines draw their noise in the embeddings' dtype, which must not follow --text-encoder-dtype.
    return {
        prefix + name: tensor.to(DTYPES[settings.dtype]) if tensor.is_floating_point() else tensor
        for prefix, text in texts.items()
        for name, tensor in zip(
            family.embeddings(length), family.encode(pipe, text or "", length, device, bool(prefix))
        )
    }


def encode_images_once(pipe: Any, mesh: Mesh, offload: Offload) -> None:
    """The stock pipeline encodes images in mid-call. Let the first rank do that for all."""
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
    from diffusers.models.modeling_outputs import AutoencoderKLOutput

    vae, once = pipe.vae, mesh.replica.run_on_rank0

    def encode(pixels: Tensor) -> Any:
        moments = once(lambda: type(vae).encode(vae, pixels.to(vae.dtype)).latent_dist.parameters, mesh.device)
        return AutoencoderKLOutput(DiagonalGaussianDistribution(moments.to(pixels.dtype)))

    def embed(*args: Any) -> Tensor:
        with offload.using(pipe.image_encoder):
            return type(pipe).encode_image(pipe, *args)

    vae.encode = encode
    if getattr(pipe, "image_encoder", False) is not False:
        pipe.encode_image = lambda *args: once(lambda: embed(*args), mesh.device)
