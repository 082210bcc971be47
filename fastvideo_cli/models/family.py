"""What the runner needs to know of a model. A family overrides what differs from these defaults."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.settings.schema import Settings
from tile_attn.geometry import Triple

EXPERTS = ("transformer", "transformer_2")  # the components that denoise; most models have only the first
Configs = Mapping[str, Mapping[str, Any]]  # model_index.json, and each part's config under the part's name
Need = Literal["never", "optional", "required"]
Shapes = dict[str, tuple[int, ...]]


class Family(ABC):
    """An instance describes one checkpoint. It is made from the configs alone, without diffusers or weights."""

    name: ClassVar[str]
    pipelines: ClassVar[tuple[str, ...]]  # diffusers' class for text, then the one for an image
    block_lists: ClassVar[tuple[str, ...]] = ("transformer_blocks",)
    self_attention: ClassVar[str] = "attn1"  # a block's name for it
    joint_attention: ClassVar[bool] = False  # text takes part in self-attention
    linear_attention: ClassVar[bool] = False
    batches_guidance: ClassVar[bool] = False  # one call with both branches, or a call for each
    fp32_vae: ClassVar[bool] = False
    schedulers: ClassVar[tuple[str, ...]] = ("unipc", "euler", "dmd")  # what may replace the checkpoint's own
    decode_tile: ClassVar[int] = 512  # pixels; larger frames decode in blended tiles

    patch: Triple
    compression: tuple[int, int]  # the VAE's, in time and in space
    defaults: dict[str, Any]  # the stock pipeline's, by our names. A model-specific setting applies if it is here
    image: Need = "never"
    last_image: Need = "never"
    timestep_per_token: bool = False
    fixed_size: tuple[int, int] | None = None
    keeps_short_side: bool = False  # an image changes only the default size's long side, not both at equal area
    largest_grid: Triple = (1 << 20, 1 << 20, 1 << 20)  # what the position tables cover

    def __init__(self, configs: Configs) -> None:
        self.configs, self.index, self.scheduler = configs, configs["model_index"], configs["scheduler"]
        self.config, self.vae = configs["transformer"], configs["vae"]
        self.layers: int = self.config["num_layers"]
        self.heads: int = self.config["num_attention_heads"]
        self.head_dim: int = self.config["attention_head_dim"]

    @property
    def size_multiple(self) -> int:
        return self.compression[1] * self.patch[1]

    def check(self, settings: Settings) -> None:  # noqa: B027
        """Refuse what only this family cannot do."""

    def advice(self, settings: Settings) -> list[str]:
        """Notices of what runs, but is not what the model was trained for."""
        return []

    def corrected_defaults(self, dtype: str) -> dict[str, str | float]:
        """What this model needs in place of a setting's declared default, which the first release used."""
        return {}

    def grid(self, settings: Settings) -> Triple:
        frames = (settings.num_frames - 1) // self.compression[0] + 1
        step = self.compression[1] * self.patch[1]
        return -(-frames // self.patch[0]), settings.height // step, settings.width // step

    def grid_of_call(self, call: Mapping[str, Any]) -> Triple:
        """The token grid, from the arguments of the transformer's `forward`."""
        t, h, w = (size // patch for size, patch in zip(call["hidden_states"].shape[2:], self.patch))
        return t, h, w

    def blocks(self, transformer: nn.Module) -> list[Any]:
        return [block for name in self.block_lists for block in getattr(transformer, name)]

    @abstractmethod
    def processor(self, path: AttentionPath) -> object:
        """The attention processor that makes q, k and v and hands them to `path`."""

    @abstractmethod
    def shard(self, transformer: Any, path: AttentionPath) -> None:
        """Hook whatever has a row per token, the hidden states aside, so that it holds this rank's rows."""

    def text_projections(self, block: Any, text: Tensor) -> dict[str, Tensor]:
        """The linear layers of the block's cross-attention that see only the prompt, with their inputs."""
        return {"to_k": text, "to_v": text} if getattr(block, "attn2", None) else {}

    @abstractmethod
    def embeddings(self, length: int) -> Shapes:
        """What `encode` returns first, by the pipeline's names, with one sample's shapes."""

    def encode(self, pipe: Any, text: str, length: int, device: torch.device, negative: bool) -> tuple[Tensor, ...]:
        return pipe.encode_prompt(text, do_classifier_free_guidance=False, max_sequence_length=length, device=device)

    def arguments(self, pipe: Any, settings: Settings) -> dict[str, Any]:
        """The pipeline's arguments, but for embeddings and images. It may set the pipeline up too."""
        return settings.model_dump(include={"height", "width", "num_frames", "num_inference_steps", "guidance_scale"})

    def vae_input(self, pipe: Any, latents: Tensor, settings: Settings) -> Tensor:
        """What the VAE decodes, `[1, C, T, H, W]`, from what the pipeline returns."""
        return latents.to(pipe.vae.dtype) / pipe.vae.config.scaling_factor

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        return vae.decode(latents, return_dict=False)[0]
