"""File names from prompts: safe for any text, and distinct for distinct prompts."""

import hashlib
import re
from collections.abc import Iterator
from itertools import count

from fastvideo_cli.settings.schema import Settings

LONGEST_NAME = 250  # bytes; most file systems allow 255, and the record's ending is longer than the video's


def _mark(prompt: str) -> str:
    return hashlib.sha256(prompt.encode()).hexdigest()[:8]


def automatic_names(settings: Settings) -> Iterator[str]:
    prompt = settings.prompt or ""
    words = "-".join(re.findall(r"[^\W_]+", prompt.lower()))[:48].strip("-")
    # The mark keeps prompts apart that differ only in case, in punctuation or past the cut.
    stem = f"{words or 'video'}-{_mark(prompt)}-{settings.seed}"
    yield f"{stem}.mp4"
    yield from (f"{stem}-{number}.mp4" for number in count(2))


def templated_name(template: str, prompt: str, seed: int, index: int) -> str:
    """The prompt stands as it is, unless a file name cannot hold it. Then a mark keeps it distinct."""
    template += "" if template.lower().endswith(".mp4") else ".mp4"
    rest = template.format(prompt="", seed=seed, index=index).rpartition("/")[2]
    room = (LONGEST_NAME - len(rest.encode())) // max(1, template.count("{prompt}"))
    safe = re.sub(r"[/\\\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]|^[.-]", "_", prompt)
    if safe != prompt or len(safe.encode()) > room:
        safe = f"{safe.encode()[: max(0, room - 9)].decode(errors='ignore')}~{_mark(prompt)}"
    return template.format(prompt=safe, seed=seed, index=index)
