"""Wan 2.1 and 2.2: text or image to video, one expert or two."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.denoise.hooks import shard_rope, shard_timesteps
from fastvideo_cli.messages import InputError
from fastvideo_cli.models.family import Configs, Family, Shapes
from fastvideo_cli.models.processors import Rope, project, rotate, split_heads
from fastvideo_cli.settings.schema import Settings

TEXT_LENGTH = 512  # stock cross-attention takes whatever comes before this many tokens to be the image


@dataclass(eq=False)
class WanProcessor:
    path: AttentionPath

    def __call__(self, attn: Any, x: Tensor, _text: None, _mask: None, rope: Rope) -> Tensor:
        q, k, v = project(attn, x)
        q, k, v = split_heads(attn, attn.norm_q(q), attn.norm_k(k), v)
        return attn.to_out[0](self.path(attn, rotate(q, *rope), rotate(k, *rope), v).flatten(2))


def denormalise(latents: Tensor, vae: Any) -> Tensor:
    latents = latents.to(vae.dtype)
    mean, std = (
        torch.tensor(vae.config[name]).to(latents).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std")
    )
    return latents * std + mean


class Wan(Family):
    name = "Wan"
    pipelines = ("WanPipeline", "WanImageToVideoPipeline")
    block_lists = ("blocks",)
    fp32_vae = True

    def __init__(self, configs: Configs) -> None:
        super().__init__(configs)
        self.patch = tuple(self.config["patch_size"])
        self.compression = self.vae.get("scale_factor_temporal", 4), self.vae.get("scale_factor_spatial", 8)
        self.largest_grid = (self.config.get("rope_max_seq_len", 1024),) * 3
        self.defaults = {"height": 480, "width": 832, "num_frames": 81, "guidance_scale": 5.0, "fps": 16}
        self.defaults |= {"num_inference_steps": 50, "max_sequence_length": TEXT_LENGTH}
        if "transformer_2" in configs:
            self.defaults |= {"boundary_ratio": self.index["boundary_ratio"], "guidance_scale_2": None}
        if self.index.get("expand_timesteps"):
            self.image, self.timestep_per_token = "optional", True
            self.defaults["fps"] = 24
        elif self.config["in_channels"] > self.vae["z_dim"]:
            self.image = "required"
            # A model with an image encoder reads as many images as it was trained on.
            if self.config.get("pos_embed_seq_len"):
                self.last_image = "required"
            elif not self.config.get("image_dim"):
                self.last_image = "optional"

    def check(self, settings: Settings) -> None:
        if self.config.get("added_kv_proj_dim") and settings.max_sequence_length != TEXT_LENGTH:
            raise InputError(f"Wan 2.1's image models need --max-sequence-length {TEXT_LENGTH}.")

    def processor(self, path: AttentionPath) -> object:
        return WanProcessor(path)

    def shard(self, transformer: Any, path: AttentionPath) -> None:
        shard_rope(transformer.rope, path, dim=1)
        shard_timesteps(transformer, path)

    def text_projections(self, block: Any, text: Tensor) -> dict[str, Tensor]:
        if block.attn2.add_k_proj is None:
            return super().text_projections(block, text)
        image, text = text[:, :-TEXT_LENGTH], text[:, -TEXT_LENGTH:]
        return {"to_k": text, "to_v": text, "add_k_proj": image, "add_v_proj": image}

    def embeddings(self, length: int) -> Shapes:
        return {"prompt_embeds": (length, self.config.get("text_dim", 4096))}

    def arguments(self, pipe: Any, settings: Settings) -> dict[str, Any]:
        pipe.register_to_config(boundary_ratio=settings.boundary_ratio, expand_timesteps=self.timestep_per_token)
        return super().arguments(pipe, settings) | {"guidance_scale_2": settings.guidance_scale_2}

    def vae_input(self, pipe: Any, latents: Tensor, settings: Settings) -> Tensor:
        return denormalise(latents, pipe.vae)
