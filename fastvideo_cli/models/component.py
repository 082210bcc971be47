"""One part of a model: what loads it, and where its repository keeps it."""

from typing import NamedTuple


class Component(NamedTuple):
    library: str  # whose manner of class it is: diffusers or transformers
    class_name: str
    folder: str | None  # None if it is made from a config of ours alone
    config_file: str | None = None  # in the folder, where a family reads it
    weight_file: str | None = None  # in the folder, unless its library's loader finds the weights
