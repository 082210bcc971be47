"""HunyuanVideo and HunyuanVideo-1.5: joint attention, with padded text after the video."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.denoise.hooks import Call, before, shard_rope
from fastvideo_cli.models.family import Configs, Family, Shapes
from fastvideo_cli.models.processors import JointProcessor
from fastvideo_cli.settings.schema import Settings


class HunyuanVideo(Family):
    name = "HunyuanVideo"
    pipelines: ClassVar[tuple[str, ...]] = ("HunyuanVideoPipeline",)
    block_lists: ClassVar[tuple[str, ...]] = ("transformer_blocks", "single_transformer_blocks")
    self_attention = "attn"
    joint_attention = True

    def __init__(self, configs: Configs) -> None:
        super().__init__(configs)
        self.layers += self.config.get("num_single_layers", 0)
        self.patch = self.config["patch_size_t"], self.config["patch_size"], self.config["patch_size"]
        self.compression = self.vae["temporal_compression_ratio"], self.vae["spatial_compression_ratio"]
        self.defaults = {"height": 720, "width": 1280, "num_frames": 129, "guidance_scale": 1.0, "fps": 24}
        self.defaults |= {"num_inference_steps": 50, "max_sequence_length": 256}
        if self.config.get("guidance_embeds"):
            self.defaults["embedded_cfg_scale"] = 6.0

    def processor(self, path: AttentionPath) -> object:
        return JointProcessor(path)

    def shard(self, transformer: Any, path: AttentionPath) -> None:
        def drop_padding(call: Call) -> None:
            # Nothing reads the padded text, so the blocks need not compute it. Lengths stand in for any mask.
            # Two rows stay, since the compiler would build a block of its own for one.
            call["encoder_hidden_states"] = call["encoder_hidden_states"][:, : max(2, *path.text_lengths)]

        shard_rope(transformer.rope, path, dim=0)
        self.measure_text(transformer, path)
        before(transformer.transformer_blocks[0], drop_padding)

    def measure_text(self, transformer: Any, path: AttentionPath) -> None:
        before(transformer, lambda call: path.measure_text(call["encoder_attention_mask"]))

    def embeddings(self, length: int) -> Shapes:
        return {
            "prompt_embeds": (length, self.config.get("text_embed_dim", 4096)),
            "pooled_prompt_embeds": (self.config.get("pooled_projection_dim", 768),),
            "prompt_attention_mask": (length,),
        }

    def encode(self, pipe: Any, text: str, length: int, device: torch.device, negative: bool) -> tuple[Tensor, ...]:
        return pipe.encode_prompt(text, max_sequence_length=length, device=device)

    def arguments(self, pipe: Any, settings: Settings) -> dict[str, Any]:
        scales = {"true_cfg_scale": settings.guidance_scale, "guidance_scale": settings.embedded_cfg_scale or 0.0}
        return super().arguments(pipe, settings) | scales


class HunyuanVideo15(HunyuanVideo):
    name = "HunyuanVideo-1.5"
    pipelines = ("HunyuanVideo15Pipeline",)
    block_lists = ("transformer_blocks",)
    decode_tile = 256  # its VAE attends over all frames of a tile at once

    def __init__(self, configs: Configs) -> None:
        super().__init__(configs)
        # The stock pipeline takes 16:9 at about the square of `target_size`.
        height, width = {640: (480, 848), 960: (720, 1280)}.get(self.config.get("target_size", 640), (480, 848))
        guidance = configs["guider"]["guidance_scale"] if configs["guider"].get("enabled", True) else 1.0
        self.defaults |= {"height": height, "width": width, "num_frames": 121, "guidance_scale": guidance}
        self.defaults["max_sequence_length"] = 1000

    def measure_text(self, transformer: Any, path: AttentionPath) -> None:
        # The transformer joins three sources of text and sorts the padding to the end.
        before(transformer.transformer_blocks[0], lambda call: path.measure_text(call["attention_mask"]))

    def embeddings(self, length: int) -> Shapes:
        return {
            "prompt_embeds": (length, self.config.get("text_embed_dim", 3584)),
            "prompt_embeds_mask": (length,),
            "prompt_embeds_2": (256, self.config.get("text_embed_2_dim", 1472)),
            "prompt_embeds_mask_2": (256,),
        }

    def encode(self, pipe: Any, text: str, length: int, device: torch.device, negative: bool) -> tuple[Tensor, ...]:
        pipe.tokenizer_max_length = length
        return pipe.encode_prompt(text, device=device)

    def arguments(self, pipe: Any, settings: Settings) -> dict[str, Any]:
        pipe.guider = pipe.guider.new(guidance_scale=settings.guidance_scale, enabled=settings.guided)
        return settings.model_dump(include={"height", "width", "num_frames", "num_inference_steps"})
