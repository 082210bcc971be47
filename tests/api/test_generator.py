"""The Python interface's errors."""

import pytest

from fastvideo_cli import VideoGenerator, accelerate_pipeline
from tests.support.oracle import (
    stock_pipeline,
)


def test_the_python_interface_refuses_what_it_cannot_do(model):
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        VideoGenerator.from_pretrained(model(), num_gpus=2)
    with pytest.raises(ValueError, match="dtype needs another load"):
        VideoGenerator.from_pretrained(model()).generate_video("a fox", dtype="bf16")
    with pytest.raises(ValueError, match="not height"):
        accelerate_pipeline(stock_pipeline(model()), height=64)
    with pytest.raises(ValueError, match="nearest is window"):
        accelerate_pipeline(stock_pipeline(model()), windw=(3, 3, 3))
