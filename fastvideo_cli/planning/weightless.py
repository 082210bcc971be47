"""A model's real pipeline from its configs alone, for benchmarks and plans."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from fastvideo_cli.engine.components import Components, assemble
from fastvideo_cli.jobs.dtypes import narrow_decoder
from fastvideo_cli.jobs.job import Job, with_strategy
from fastvideo_cli.jobs.memory import component_dtype
from fastvideo_cli.jobs.resolve import resolve
from fastvideo_cli.models import detect
from fastvideo_cli.models.checkpoint import open_checkpoint, shipped_checkpoint
from fastvideo_cli.models.family import Configs, Family
from fastvideo_cli.models.wan_decoder import speed_up_vae
from fastvideo_cli.parallel.devices import DTYPES
from fastvideo_cli.settings.overrides import Overrides
from fastvideo_cli.settings.schema import Settings
from fastvideo_cli.weights.build import empty_model
from fastvideo_cli.weights.files import Weights, component_class


def describe(source: str) -> Family:
    """A preset's model needs no network; any other needs only its config files."""
    return detect((shipped_checkpoint(source) or open_checkpoint(source)).configs, source)


def with_layers(family: Family, layers: int) -> Family:
    """The same model with fewer blocks, keeping the share of each kind."""
    single = family.config.get("num_single_layers", 0) * layers // family.layers
    config = {**family.config, "num_layers": layers - single}
    if "num_single_layers" in config:
        config["num_single_layers"] = single
    configs: Configs = {**family.configs, "transformer": config}
    return type(family)(configs)


def blank_job(overrides: Overrides, family: Family) -> Job:
    overrides, strategy, _ = with_strategy(overrides, family)
    settings = resolve(overrides, family)
    needs = {"image": family.image, "last_image": family.last_image}
    names = [
        name for name, need in needs.items() if need == "required" or (need != "never" and f"{name}_path" in overrides)
    ]
    images = {name: Image.new("RGB", (settings.width, settings.height)) for name in names}
    return Job(settings, strategy, images, {})


class MadeUp(dict[str, Tensor]):
    """Tensors on the meta device, each made by `make` when it is read."""

    make: Callable[[Tensor], Tensor]

    def __getitem__(self, name: str) -> Tensor:
        return self.make(super().__getitem__(name))


def made_up_weights(family: Family, make: Callable[[Tensor], Tensor]) -> Weights:
    tensors = MadeUp(empty_model(family.config).state_dict())
    tensors.make = make
    return Weights("made-up weights", lambda: tensors)


def blank_embeddings(family: Family, settings: Settings, device: torch.device) -> dict[str, Tensor]:
    """Of a prompt that fills its length."""

    def blank(name: str, shape: tuple[int, ...]) -> Tensor:
        if "mask" in name:
            return torch.ones(1, *shape, dtype=torch.long, device=device)
        return torch.randn(1, *shape, dtype=DTYPES[settings.dtype], device=device)

    shapes = family.embeddings(settings.max_sequence_length)
    return {
        prefix + name: blank(name, shape)
        for prefix in ("", "negative_")[: 1 + settings.guided]
        for name, shape in shapes.items()
    }


def weightless_components(family: Family, settings: Settings) -> Components:
    """All but the transformers and the encoders. The VAE is on the meta device."""
    vae = dict(family.vae)
    if "z_dim" in vae:
        vae |= {"latents_mean": [0.0] * vae["z_dim"], "latents_std": [1.0] * vae["z_dim"]}
    small = {name: family.configs[name] for name in ("scheduler", "guider") if name in family.configs}
    parts = {
        name: component_class("diffusers", config["_class_name"]).from_config(dict(config))
        for name, config in small.items()
    }
    parts["vae"] = torch.nn.Module.to(empty_model(vae), component_dtype("vae", family, settings))
    narrow_decoder(parts["vae"], family, settings)
    speed_up_vae(parts["vae"])
    return parts


def weightless_pipeline(parts: Components, transformer: Any, family: Family, job: Job, device: torch.device) -> Any:
    """Images encode to zeros. The shape that the VAE was asked to encode is left in `pipe.encoded_shape`."""
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
    from diffusers.models.modeling_outputs import AutoencoderKLOutput

    experts = {name: transformer for name in family.configs if name.startswith("transformer")}
    pipe = assemble(parts | experts, family, bool(job.images))
    (time, space), config = family.compression, pipe.vae.config

    def encode(pixels: Tensor) -> Any:
        pipe.encoded_shape = _, _, frames, height, width = pixels.shape
        channels = 2 * (config.get("z_dim") or config.latent_channels)
        moments = torch.zeros(1, channels, (frames - 1) // time + 1, height // space, width // space, device=device)
        return AutoencoderKLOutput(DiagonalGaussianDistribution(moments))

    pipe.vae.encode = encode
    tokens = (family.config.get("pos_embed_seq_len") or 514) // 2
    pipe.encode_image = lambda *_: torch.zeros(len(job.images), tokens, family.config["image_dim"], device=device)
    return pipe
