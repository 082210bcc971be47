"""Encode the prompts, with notices about the parts that the model will not see."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastvideo_cli.denoise.cfg_parallel import NEGATIVE
from fastvideo_cli.messages import warn
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.devices import DTYPES
from fastvideo_cli.settings.schema import Settings

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline
    from transformers import PreTrainedTokenizerBase

SMALL_VOCABULARY = 64
UNKNOWN_WORDS_SHOWN = 20


def encode_prompts(
    pipe: DiffusionPipeline, family: Family, settings: Settings, device: torch.device
) -> dict[str, Tensor]:
    """By the names of the pipeline's arguments."""
    length = settings.max_sequence_length
    texts = {"": settings.prompt or ""}
    if settings.guided:
        texts[NEGATIVE] = settings.negative_prompt or ""
    embeddings = {}
    for prefix, text in texts.items():
        negative = prefix == NEGATIVE
        _check_prompt(pipe.tokenizer, "negative prompt" if negative else "prompt", text, length)
        tensors = family.encode(pipe, text, length, device, negative)
        for name, tensor in zip(family.embeddings(length), tensors):
            # Pipelines draw their noise in the embeddings' dtype, which must not follow --text-encoder-dtype.
            embeddings[prefix + name] = tensor.to(DTYPES[settings.dtype]) if tensor.is_floating_point() else tensor
    return embeddings


def _check_prompt(tokenizer: PreTrainedTokenizerBase, name: str, text: str, length: int) -> None:
    if not text:
        return
    tokens = tokenizer(text, verbose=False).input_ids
    if len(tokens) > length:
        warn(f"The {name} has {len(tokens)} tokens, and the model reads the first {length}.")
    if tokenizer.unk_token_id in tokens:
        distinct_words = dict.fromkeys(text.split())
        unknown = [word for word in distinct_words if tokenizer.unk_token_id in tokenizer(word).input_ids]
        shown = " ".join(unknown[:UNKNOWN_WORDS_SHOWN])
        warn(f"The model does not know these words of the {name}: {shown}.{_describe_vocabulary(tokenizer)}")


def _describe_vocabulary(tokenizer: PreTrainedTokenizerBase) -> str:
    if len(tokenizer) > SMALL_VOCABULARY:
        return ""
    words = tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
    in_order = sorted(words, key=tokenizer.convert_tokens_to_ids)
    return f" It can draw only what these words say: {', '.join(in_order)}."
