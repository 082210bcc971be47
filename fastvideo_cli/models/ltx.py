"""LTX-Video: text or image to video, with RoPE across all heads at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.denoise.hooks import shard_rope, shard_timesteps
from fastvideo_cli.messages import InputError
from fastvideo_cli.models.family import Configs, Family, Shapes
from fastvideo_cli.models.processors import Rope, project, rotate, split_heads
from fastvideo_cli.parallel.devices import DTYPES
from fastvideo_cli.settings.schema import Settings
from tile_attn.geometry import Triple

# For a VAE that takes a timestep, as from 0.9.1: it does the last of the denoising.
TIMED_DECODING = {"decode_timestep": 0.05, "decode_noise_scale": 0.025}


@dataclass(eq=False)
class LTXProcessor:
    path: AttentionPath

    def __call__(self, attn: Any, x: Tensor, _text: None, _mask: None, rope: Rope) -> Tensor:
        q, k, v = project(attn, x)
        q, k, v = split_heads(attn, rotate(attn.norm_q(q), *rope), rotate(attn.norm_k(k), *rope), v)
        return attn.to_out[0](self.path(attn, q, k, v).flatten(2))


class LTXVideo(Family):
    name = "LTX-Video"
    pipelines: ClassVar[tuple[str, ...]] = ("LTXPipeline", "LTXImageToVideoPipeline")
    batches_guidance = True
    decode_tile = 768
    image = "optional"
    timestep_per_token = True  # with an image

    def __init__(self, configs: Configs) -> None:
        super().__init__(configs)
        self.patch = self.config["patch_size_t"], self.config["patch_size"], self.config["patch_size"]
        scale = 2 ** sum(self.vae["spatio_temporal_scaling"])
        self.compression = (
            self.vae.get("temporal_compression_ratio") or self.vae["patch_size_t"] * scale,
            self.vae.get("spatial_compression_ratio") or self.vae["patch_size"] * scale,
        )
        self.defaults = {"height": 512, "width": 704, "num_frames": 161, "guidance_scale": 3.0, "fps": 25}
        self.defaults |= {"num_inference_steps": 50, "max_sequence_length": 128}
        if self.vae.get("timestep_conditioning"):
            self.defaults |= TIMED_DECODING

    @property
    def size_multiple(self) -> int:
        return max(32, super().size_multiple)

    def corrected_defaults(self, dtype: str) -> dict[str, str | float]:
        return dict(TIMED_DECODING) if self.vae.get("timestep_conditioning") else {}

    def grid_of_call(self, call: Mapping[str, Any]) -> Triple:
        return call["num_frames"], call["height"], call["width"]

    def processor(self, path: AttentionPath) -> object:
        return LTXProcessor(path)

    def shard(self, transformer: Any, path: AttentionPath) -> None:
        shard_rope(transformer.rope, path, dim=1)
        shard_timesteps(transformer, path)

    def embeddings(self, length: int) -> Shapes:
        return {
            "prompt_embeds": (length, self.config.get("caption_channels", 4096)),
            "prompt_attention_mask": (length,),
        }

    def arguments(self, pipe: Any, settings: Settings) -> dict[str, Any]:
        return super().arguments(pipe, settings) | {"frame_rate": settings.fps}

    def unpack(self, pipe: Any, latents: Tensor, settings: Settings) -> Tensor:
        return pipe._unpack_latents(latents, *self.grid(settings), self.patch[1], self.patch[0])

    def vae_input(self, pipe: Any, latents: Tensor, settings: Settings) -> Tensor:
        vae, latents = pipe.vae, self.unpack(pipe, latents, settings)
        latents = pipe._denormalize_latents(latents, vae.latents_mean, vae.latents_std, vae.config.scaling_factor)
        latents = latents.to(vae.dtype)
        vae.decode_timestep = settings.decode_timestep
        if share := settings.decode_noise_scale:
            # As in the stock pipeline, this noise follows the denoising's, from the same generator.
            noise = torch.randn(latents.shape, generator=pipe.generator, dtype=DTYPES[settings.dtype])
            latents = torch.lerp(latents, noise.to(latents), share)
        return latents

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        timestep = latents.new_full((1,), getattr(vae, "decode_timestep", 0.0))
        return vae.decode(latents, timestep if vae.config.timestep_conditioning else None, return_dict=False)[0]


class LTXCondition(LTXVideo):
    """From 0.9.7. Its pipeline has its own noise levels, and places tokens by their coordinates in pixels."""

    name = "LTX-Video 0.9.7"
    pipelines = ("LTXConditionPipeline",)
    schedulers = ("euler", "dmd")  # it steps with a timestep per token

    def __init__(self, configs: Configs) -> None:
        super().__init__(configs)
        self.defaults["max_sequence_length"] = 256
        self.video_grid: Triple | None = None  # unknown under `accelerate_pipeline`

    def corrected_defaults(self, dtype: str) -> dict[str, str | float]:
        return {}  # the first release refused this model

    def arguments(self, pipe: Any, settings: Settings) -> dict[str, Any]:
        self.video_grid = self.grid(settings)
        return super().arguments(pipe, settings)

    def grid_of_call(self, call: Mapping[str, Any]) -> Triple:
        if self.video_grid:
            return self.video_grid
        coordinates = call["video_coords"][0]
        frames, height, width = (len(axis.unique()) for axis in coordinates)
        is_in_order = bool((coordinates[0].diff() >= 0).all())
        if frames * height * width != coordinates.shape[1] or not is_in_order:
            raise InputError("A condition after the first frame adds tokens outside the grid, which is not supported.")
        return frames, height, width

    def unpack(self, pipe: Any, latents: Tensor, settings: Settings) -> Tensor:
        return latents
