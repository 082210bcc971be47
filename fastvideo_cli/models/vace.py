"""Wan VACE: control blocks read a guiding video, a mask and reference images, and give the main blocks hints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from PIL import Image
from torch import Tensor

from fastvideo_cli.messages import InputError
from fastvideo_cli.models.family import Configs, Pictures
from fastvideo_cli.models.sharding import TokenInput
from fastvideo_cli.models.wan import Wan
from fastvideo_cli.settings.schema import Settings
from tile_attn.geometry import Triple

if TYPE_CHECKING:
    from diffusers import AutoencoderKLWan, WanVACEPipeline, WanVACETransformer3DModel

UNKNOWN = (128, 128, 128)  # the colour of a frame that is to be made
KEPT, MADE = "black", "white"  # in the mask


class WanVACE(Wan):
    name = "Wan VACE"
    pipelines = ("WanVACEPipeline",)
    # The control blocks run first. They are numbered last, so that the others keep Wan's numbers.
    block_lists: ClassVar[Mapping[str, str]] = {"blocks": "num_layers", "vace_blocks": "vace_layers"}
    takes_vsa = False
    takes_control = True

    def __init__(self, configs: Configs) -> None:
        super().__init__(configs)
        self.image = self.last_image = "optional"
        self.takes_video = False
        self.twin_layers = self.config["vace_layers"]

    def with_block_counts(self, counts: Sequence[int]) -> Self:
        main, control = counts
        config = {**self.config, "num_layers": main, "vace_layers": list(range(max(1, control)))}
        return type(self)({**self.configs, "transformer": config})

    def check(self, settings: Settings) -> None:
        references, most = len(settings.reference_image_path or ()), self.latent_frames(settings.num_frames)
        if references > most:
            raise InputError(f"There are {references} reference images, and {settings.num_frames} frames take {most}.")

    def grid(self, settings: Settings) -> Triple:
        """Each reference image is a latent frame in front of the video."""
        frames, height, width = super().grid(settings)
        return frames + len(settings.reference_image_path or ()), height, width

    def with_inputs(
        self, arguments: dict[str, Any], inputs: Pictures, pipe: WanVACEPipeline, settings: Settings
    ) -> dict[str, Any]:
        scale = 1.0 if settings.control_scale is None else settings.control_scale
        arguments = arguments | {"conditioning_scale": scale, "reference_images": inputs.get("reference_image")}
        if inputs.keys() & {"control_video", "image", "last_image"}:
            arguments["video"], arguments["mask"] = _video_and_mask(inputs, settings)
        return arguments

    def token_inputs(self, transformer: WanVACETransformer3DModel) -> list[TokenInput]:
        first = transformer.vace_blocks[0]  # the only one that reads `hidden_states`
        control = [TokenInput(first, argument, dim=1) for argument in ("hidden_states", "control_hidden_states")]
        return super().token_inputs(transformer) + control

    def vae_input(
        self, vae: AutoencoderKLWan, latents: Tensor, settings: Settings, generator: torch.Generator
    ) -> Tensor:
        without_references = latents[:, :, -self.latent_frames(settings.num_frames) :]
        return super().vae_input(vae, without_references, settings, generator)


def _video_and_mask(inputs: Pictures, settings: Settings) -> tuple[list[Image.Image], list[Image.Image]]:
    """A first or last frame goes into the video, under a mask that keeps it."""
    size, frames = (settings.width, settings.height), settings.num_frames
    video = list(inputs.get("control_video") or [Image.new("RGB", size, UNKNOWN)] * frames)
    given_mask = inputs.get("mask") or Image.new("L", size, MADE)
    mask_frames = given_mask if isinstance(given_mask, list) else [given_mask] * frames
    mask = [frame.convert("L") for frame in mask_frames]
    for name, index in (("image", 0), ("last_image", -1)):
        if name in inputs:
            video[index], mask[index] = inputs[name], Image.new("L", size, KEPT)
    return video, mask
