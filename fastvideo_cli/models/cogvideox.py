"""CogVideoX 2b, 5b and 1.5: joint attention, with RoPE made by the pipeline or with none."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.denoise.hooks import Call, before
from fastvideo_cli.messages import InputError, times
from fastvideo_cli.models.family import Configs, Family, Shapes
from fastvideo_cli.models.processors import JointProcessor
from fastvideo_cli.settings.schema import Settings
from tile_attn.geometry import Triple


class CogVideoX(Family):
    name = "CogVideoX"
    pipelines = ("CogVideoXPipeline", "CogVideoXImageToVideoPipeline")
    joint_attention = batches_guidance = True
    schedulers = ("dpm",)
    decode_tile = 768

    def __init__(self, configs: Configs) -> None:
        super().__init__(configs)
        config, patch = self.config, self.config["patch_size"]
        self.patch = config.get("patch_size_t") or 1, patch, patch
        self.compression = self.vae["temporal_compression_ratio"], 2 ** (len(self.vae["block_out_channels"]) - 1)
        height, width = (config[name] * self.compression[1] for name in ("sample_height", "sample_width"))
        self.defaults = {"height": height, "width": width, "num_frames": config["sample_frames"], "guidance_scale": 6.0}
        self.defaults |= {"num_inference_steps": 50, "max_sequence_length": config["max_text_seq_length"], "fps": 8}
        self.defaults["guidance_schedule"] = "constant"
        if config.get("patch_size_t"):
            # In 1.5, the config's sample size is only that of the RoPE table.
            self.defaults |= {"height": min(height, 768), "width": min(width, 1360), "fps": 16}
            self.largest_grid = self.largest_grid[0], config["sample_height"] // patch, config["sample_width"] // patch
        if config.get("use_learned_positional_embeddings"):
            self.fixed_size = height, width
        if config["in_channels"] > self.vae["latent_channels"]:
            self.image = "required"
            self.keeps_short_side = bool(config.get("patch_size_t"))

    def check(self, settings: Settings) -> None:
        length = self.config["max_text_seq_length"]
        has_table = self.fixed_size or not self.config.get("use_rotary_positional_embeddings")
        if has_table and settings.max_sequence_length != length:
            raise InputError(f"This model's position table needs --max-sequence-length {length}.")

    def advice(self, settings: Settings) -> list[str]:
        return [text for text in (self._advice_on_frames(settings.num_frames), self._advice_on_size(settings)) if text]

    def _advice_on_frames(self, frames: int) -> str | None:
        trained = self.config["sample_frames"]
        if self.config.get("use_learned_positional_embeddings") and frames != trained:
            return (
                f"Keeping --num-frames {frames}, but this model's learned positions cover only {trained} frames. At "
                "any other length they are replaced by sines, which it was not trained with."
            )
        multiple, most = (16, 161) if self.config.get("patch_size_t") else (8, 49)
        if frames % multiple != 1 or frames > most:
            return f"Keeping --num-frames {frames}, but this model is made for {multiple}k + 1 frames, up to {most}."
        return None

    def _advice_on_size(self, settings: Settings) -> str | None:
        short, longest = sorted((self.defaults["height"], self.defaults["width"]))
        size = settings.height, settings.width
        if self.keeps_short_side and (min(size) != short or max(size) > longest):
            return (
                f"Keeping the size {times(*size)}, but this model is made for a short side of {short} and a long "
                f"side of up to {longest}."
            )
        return None

    def grid_of_call(self, call: Mapping[str, Any]) -> Triple:
        return super().grid_of_call({"hidden_states": call["hidden_states"].transpose(1, 2)})

    def processor(self, path: AttentionPath) -> object:
        return JointProcessor(path)

    def shard(self, transformer: Any, path: AttentionPath) -> None:
        def shard_rope(call: Call) -> None:
            if tables := call.get("image_rotary_emb"):
                call["image_rotary_emb"] = tuple(path.tokens.shard(table, 0) for table in tables)

        before(transformer, shard_rope)

    def embeddings(self, length: int) -> Shapes:
        return {"prompt_embeds": (length, self.config.get("text_embed_dim", 4096))}

    def arguments(self, pipe: Any, settings: Settings) -> dict[str, Any]:
        return super().arguments(pipe, settings) | {"use_dynamic_cfg": settings.guidance_schedule == "dynamic"}

    def vae_input(self, pipe: Any, latents: Tensor, settings: Settings) -> Tensor:
        # To fill a patch in time, the pipeline may have put a frame in front.
        frames = (settings.num_frames - 1) // self.compression[0] + 1
        return super().vae_input(pipe, latents[:, -frames:].transpose(1, 2), settings)
