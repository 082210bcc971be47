"""Tell of a default that differs from the first release's, and how to get that release's video."""

from collections.abc import Mapping

from fastvideo_cli.messages import flag


def _as_flags(values: Mapping[str, object]) -> str:
    return " ".join(f"{flag(name)} {value}" for name, value in values.items())


def correction(now: Mapping[str, object], former: Mapping[str, object]) -> str:
    return f"This model now defaults to {_as_flags(now)}. For the earlier result, add {_as_flags(former)}."
