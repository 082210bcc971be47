"""SANA-Video: linear attention, and a feed-forward with convolutions, so ranks hold whole frames."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.denoise.hooks import after, before, shard_rope
from fastvideo_cli.messages import InputError
from fastvideo_cli.models.family import Configs, Family, Shapes
from fastvideo_cli.models.processors import Rope, project, rotate, split_heads
from fastvideo_cli.models.wan import denormalise
from fastvideo_cli.parallel.linear import with_neighbours
from fastvideo_cli.settings.schema import Settings


@dataclass(eq=False)
class LinearProcessor:
    path: AttentionPath

    # `Attention.forward` drops any keyword that is not named here.
    def __call__(
        self, attn: Any, x: Tensor, encoder_hidden_states: None, attention_mask: None, rotary_emb: Rope
    ) -> Tensor:
        q, k, v = project(attn, x)
        q, k, v = split_heads(attn, attn.norm_q(q).relu().float(), attn.norm_k(k).relu().float(), v.float())
        # One D × (D + 1) state per head: keys times values, and the keys' sum.
        products = torch.einsum("bshk,bshv->bhkv", rotate(k, *rotary_emb), v)
        state = self.path.sum_state(attn, torch.cat([products, k.sum(1)[..., None]], dim=-1))
        out = torch.einsum("bshk,bhkv->bshv", rotate(q, *rotary_emb), state[..., :-1])
        total = torch.einsum("bshk,bhk->bsh", q, state[..., -1])
        return attn.to_out[0]((out / (total[..., None] + 1e-15)).flatten(2).to(x.dtype))


class SanaVideo(Family):
    name = "SANA-Video"
    pipelines = ("SanaVideoPipeline",)
    linear_attention = batches_guidance = fp32_vae = True

    def __init__(self, configs: Configs) -> None:
        super().__init__(configs)
        if self.vae.get("_class_name", "AutoencoderKLWan") != "AutoencoderKLWan":
            raise InputError(f"SANA-Video is supported with Wan's VAE, and this one has {self.vae['_class_name']}.")
        self.patch = tuple(self.config["patch_size"])
        self.compression = self.vae.get("scale_factor_temporal", 4), self.vae.get("scale_factor_spatial", 8)
        self.largest_grid = (self.config.get("rope_max_seq_len", 1024),) * 3
        self.defaults = {"height": 480, "width": 832, "num_frames": 81, "guidance_scale": 6.0, "fps": 16}
        self.defaults |= {"num_inference_steps": 50, "max_sequence_length": 300}

    @property
    def size_multiple(self) -> int:
        return max(32, super().size_multiple)

    def corrected_defaults(self, dtype: str) -> dict[str, str | float]:
        return {"text_encoder_dtype": "bf16"} if dtype == "fp16" else {}  # Gemma overflows in fp16

    def processor(self, path: AttentionPath) -> object:
        return LinearProcessor(path)

    def shard(self, transformer: Any, path: AttentionPath) -> None:
        def frames() -> list[int]:
            _, height, width = path.grid
            return [size // (height * width) for size in path.tokens.sizes]

        shard_rope(transformer.rope, path, dim=1)
        ranks = path.mesh.sequence
        for block in self.blocks(transformer) if ranks.size > 1 else ():
            before(block, lambda call: call.update(frames=max(1, frames()[ranks.rank])))
            before(block.ff.conv_temp, lambda call: call.update(input=with_neighbours(call["input"], frames(), ranks)))
            after(block.ff.conv_temp, lambda output: output[:, :, 1:-1])

    def embeddings(self, length: int) -> Shapes:
        return {
            "prompt_embeds": (length, self.config.get("caption_channels", 2304)),
            "prompt_attention_mask": (length,),
        }

    def encode(self, pipe: Any, text: str, length: int, device: torch.device, negative: bool) -> tuple[Tensor, ...]:
        preamble = (
            None if negative else inspect.signature(pipe.__call__).parameters["complex_human_instruction"].default
        )
        return pipe.encode_prompt(
            text, False, device=device, max_sequence_length=length, complex_human_instruction=preamble
        )

    def arguments(self, pipe: Any, settings: Settings) -> dict[str, Any]:
        arguments = super().arguments(pipe, settings)
        frames = arguments.pop("num_frames")
        return arguments | {"frames": frames, "use_resolution_binning": False, "negative_prompt": None}

    def vae_input(self, pipe: Any, latents: Tensor, settings: Settings) -> Tensor:
        return denormalise(latents, pipe.vae)
