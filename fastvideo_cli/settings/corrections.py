"""The notice for a default that has changed since the first release, with the flags that restore it."""

from collections.abc import Mapping

from fastvideo_cli.messages import flag


def _as_flags(values: Mapping[str, object]) -> str:
    return " ".join(f"{flag(name)} {value}" for name, value in values.items())


def correction(now: Mapping[str, object], former: Mapping[str, object]) -> str:
    return f"This model now defaults to {_as_flags(now)}. For the earlier result, add {_as_flags(former)}."
