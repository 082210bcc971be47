"""Notices about parts of a prompt that the model will not see."""

from typing import Any

from fastvideo_cli.messages import warn
from fastvideo_cli.settings.schema import Settings

SMALL_VOCABULARY = 64


def check_prompts(tokenizer: Any, settings: Settings) -> None:
    texts = {"prompt": settings.prompt, "negative prompt": settings.negative_prompt if settings.guided else None}
    for name, text in texts.items():
        if not text:
            continue
        tokens = tokenizer(text, verbose=False).input_ids
        if len(tokens) > settings.max_sequence_length:
            warn(f"The {name} has {len(tokens)} tokens, and the model reads the first {settings.max_sequence_length}.")
        if tokenizer.unk_token_id in tokens:
            unknown = [
                word for word in dict.fromkeys(text.split()) if tokenizer.unk_token_id in tokenizer(word).input_ids
            ]
            warn(
                f"The model does not know these words of the {name}: {' '.join(unknown[:20])}.{_vocabulary(tokenizer)}"
            )


def _vocabulary(tokenizer: Any) -> str:
    if len(tokenizer) > SMALL_VOCABULARY:
        return ""
    words = sorted(
        tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens), key=tokenizer.convert_tokens_to_ids
    )
    return f" It can draw only what these words say: {', '.join(words)}."
