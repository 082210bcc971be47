"""`--vae-dtype`: the dtype that the VAE decodes in."""

import torch
from torch import nn

from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.devices import DTYPES
from fastvideo_cli.settings.schema import Settings


def auto_dtype(family: Family, settings: Settings) -> torch.dtype:
    return torch.float32 if family.fp32_vae else DTYPES[settings.dtype]


def decoder_dtype(family: Family, settings: Settings) -> torch.dtype:
    return auto_dtype(family, settings) if settings.vae_dtype == "auto" else DTYPES[settings.vae_dtype]


def narrow_decoder(vae: nn.Module, family: Family, settings: Settings) -> None:
    """Cast the decoding half of Wan's VAE. Its encoder stays in fp32, since every step reads an image's latents.

    `vae.dtype` is that of the encoder, so callers go on passing fp32, and the decoder's first layer casts it.
    """
    dtype = decoder_dtype(family, settings)
    if not family.fp32_vae or dtype == torch.float32:
        return
    vae.get_submodule("decoder").to(dtype)
    first_layer = vae.get_submodule("post_quant_conv").to(dtype)
    first_layer.register_forward_pre_hook(lambda _, args: (args[0].to(dtype), *args[1:]))
