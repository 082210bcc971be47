"""A model's components on this rank, and the stock pipeline that drives them for one video."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from fastvideo_cli.denoise.offload import Offload
from fastvideo_cli.jobs.dtypes import component_dtype, decoder_dtype
from fastvideo_cli.jobs.model import Model
from fastvideo_cli.models.checkpoint import WEIGHTED, components_of
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.mesh import Mesh
from fastvideo_cli.weights.build import WeightSpec, build_transformer
from fastvideo_cli.weights.files import component_class, from_config, load_model, load_small_component

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

FIRST_RANK_ONLY = ("text_encoder", "tokenizer", "image_encoder")
Components = dict[str, Any]  # as diffusers' `pipe.components`: models, tokenizers and schedulers, by name


def load_components(model: Model, weight_specs: dict[str, WeightSpec], mesh: Mesh, offload: Offload) -> Components:
    family, settings = model.family, model.settings
    assert model.checkpoint.folder
    components: Components = {}
    for name, component in components_of(family.index).items():
        if name.startswith(FIRST_RANK_ONLY) and mesh.replica.rank > 0:
            components[name] = None
        elif name in weight_specs:
            storage_device = offload.transformer_storage_device
            components[name] = build_transformer(
                weight_specs[name], family, settings, mesh, storage_device, offload.store
            )
        elif name.startswith(WEIGHTED):
            storage_device = mesh.device if name == "vae" else offload.encoder_storage_device
            dtype = component_dtype(name, family, settings)
            components[name] = load_model(component, model.checkpoint, family.configs[name], dtype, storage_device)
        elif component.folder:
            folder = model.checkpoint.folder / component.folder
            components[name] = load_small_component(component.library, component.class_name, folder)
        else:
            components[name] = from_config(family.configs[name])
    family.prepare_vae(components["vae"], decoder_dtype(family, settings))
    return components


def new_pipeline(components: Components, family: Family, with_image: bool) -> DiffusionPipeline:
    """Each video gets its own, so that nothing carries over from the last."""
    class_name = family.pipelines[-1] if with_image else family.pipelines[0]
    pipeline_class = component_class("diffusers", class_name)
    arguments = {}
    for name, parameter in inspect.signature(pipeline_class).parameters.items():
        if name in components or parameter.default is parameter.empty:
            arguments[name] = components.get(name)
    pipe = pipeline_class(**arguments)
    pipe.set_progress_bar_config(disable=True)
    return pipe
