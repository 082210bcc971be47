"""A rough size of what a run holds, for choices that must be made before loading."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil, prod
from typing import Any, NamedTuple

import torch
from torch import nn

from fastvideo_cli.jobs.dtypes import decoder_dtype, narrow_decoder
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.devices import DTYPES, total_memory
from fastvideo_cli.settings.schema import Settings
from fastvideo_cli.weights.build import empty_model, takes_fp8
from fastvideo_cli.weights.files import component_class
from fastvideo_cli.weights.spec import Files

USABLE = 0.85  # of free memory; the rest is left for the allocator and the libraries' workspaces
# A block's peak, in rows of the model's width per token, as traced by `fastvideo plan`.
ROWS_PER_TOKEN = 12
ROWS_PER_TOKEN_WITH_TIMESTEPS = 42
ROWS_FOR_ROUNDING = 10  # more, for the fp32 temporaries of 8-bit products that are not compiled
ENCODING_BYTES_PER_PIXEL = 14_000  # Wan's VAE, in fp32


def component_dtype(name: str, family: Family, settings: Settings) -> torch.dtype:
    """What a part is loaded in. `narrow_decoder` then changes half of Wan's VAE."""
    if name == "image_encoder" or (name == "vae" and family.fp32_vae):
        return torch.float32
    if name == "vae":
        return decoder_dtype(family, settings)
    if name.startswith("text_encoder") and settings.text_encoder_dtype != "auto":
        return DTYPES[settings.text_encoder_dtype]
    return DTYPES[settings.dtype]


def empty_encoder(config: Mapping[str, Any]) -> Any:
    kind = component_class("transformers", config["architectures"][0])
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(dict(config))).eval()


@dataclass(frozen=True)
class Footprint:
    """Bytes on one rank."""

    experts: tuple[int, ...]
    encoders: int
    vae: int
    activations: int
    image_encoding: int = 0  # the VAE's peak on the first rank, before any transformer has run

    @property
    def weights(self) -> int:
        return sum(self.experts) + self.encoders + self.vae

    def offload(self, free: int) -> str:
        """The least offloading that fits."""
        if self.weights + max(self.activations, self.image_encoding) <= USABLE * free:
            return "none"
        return "model" if max(self.experts) + self.vae + self.activations <= USABLE * free else "block"


class WeightCounts(NamedTuple):
    total: int
    packable: int = 0  # those that can be stored in 8 bits


@lru_cache(maxsize=16)
def _count_weights(family: Family, name: str) -> WeightCounts:
    """Building even an empty model takes a good part of a second, and every layout asks again."""
    config = family.configs[name]
    if "_encoder" in name:
        return WeightCounts(empty_encoder(config).num_parameters())
    model = empty_model(config)
    packable = [
        layer for block in family.blocks(model) for key, layer in block.named_modules() if takes_fp8(key, layer)
    ]
    return WeightCounts(model.num_parameters(), sum(layer.weight.numel() for layer in packable))


@lru_cache(maxsize=4)
def _empty_vae(family: Family) -> nn.Module:
    return empty_model(family.vae)


def _vae_bytes(family: Family, settings: Settings) -> int:
    vae = nn.Module.to(_empty_vae(family), component_dtype("vae", family, settings))
    narrow_decoder(vae, family, settings)
    return sum(weight.nbytes for weight in vae.parameters())


def footprint(family: Family, settings: Settings, files: Files) -> Footprint:
    sizes = {}
    for name in family.configs:
        itemsize = component_dtype(name, family, settings).itemsize
        if name == "vae":
            sizes[name] = _vae_bytes(family, settings)
        elif "_encoder" in name:
            sizes[name] = _count_weights(family, name).total * itemsize
        elif name.startswith("transformer"):
            total, packable = _count_weights(family, name)
            packed = packable if settings.weight_dtype == "fp8" or settings.linear_precision != "exact" else 0
            sizes[name] = (total - packed) * itemsize + packed
            for path in files.get(name.replace("transformer", "transformer_path"), ()):
                if (size := path.stat().st_size) < 1.5 * packable:  # a quantised file is held as it is
                    sizes[name] = size
    share = settings.sp_size if settings.shard_weights else 1
    batch = 2 if settings.guided and family.batches_guidance and not settings.cfg_parallel else 1
    rows = ROWS_PER_TOKEN_WITH_TIMESTEPS if family.timestep_per_token else ROWS_PER_TOKEN
    if settings.linear_precision != "exact" and not settings.compile:
        rows += ROWS_FOR_ROUNDING
    row = family.heads * family.head_dim * DTYPES[settings.dtype].itemsize
    return Footprint(
        experts=tuple(size // share for name, size in sizes.items() if name.startswith("transformer")),
        encoders=sum(size for name, size in sizes.items() if "_encoder" in name),
        vae=sizes["vae"],
        activations=batch * prod(family.grid(settings)) * rows * row // settings.sp_size,
        image_encoding=ENCODING_BYTES_PER_PIXEL * settings.height * settings.width * (family.image == "required"),
    )


def replicas_on_node(settings: Settings, ranks: int) -> int:
    ranks_per_replica = settings.num_gpus // settings.dp_size
    return ceil(ranks / ranks_per_replica)


def host_weight_bytes(size: Footprint, settings: Settings, offload: str, ranks: int, sharers: int) -> int:
    """On a node with `ranks` ranks, of which `sharers` share each copy of the offloaded transformers."""
    encoders = size.encoders * replicas_on_node(settings, ranks)  # only a replica's first rank has them
    if settings.device == "cpu":
        return encoders + ranks * (sum(size.experts) + size.vae)
    if offload == "none":
        return 0
    if settings.shard_weights:
        return encoders
    return encoders + ceil(ranks / sharers) * sum(size.experts)


def most_replicas(family: Family, settings: Settings, files: Files, videos: int) -> int:
    """Replicas exchange nothing, so a batch takes as many as there are videos for, while one still fits."""
    ranks, memory = settings.num_gpus, total_memory(settings.device)
    alone = footprint(family, settings.model_copy(update={"sp_size": 1, "cfg_parallel": False}), files)
    for replicas in (count for count in range(min(ranks, videos), 1, -1) if ranks % count == 0):
        size = replace(alone, activations=alone.activations * replicas // ranks)
        if size.offload(memory // ranks if settings.device == "cpu" else memory) != "block":
            return replicas
    return 1
