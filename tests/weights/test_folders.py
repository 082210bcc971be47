"""Checkpoints as they are published."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.oracle import BASE, error, ours, stock, stock_pipeline
from tests.support.variants import SMALL


@pytest.mark.parametrize(("variant", "shard_size"), [("bf16", "1GB"), ("fp16", "5KB")])
def test_a_variant_loads_where_there_is_no_plain_copy(model, variant, shard_size):
    stock_pipeline(model()).save_pretrained("copy", variant=variant, max_shard_size=shard_size)
    assert all(variant in path.name for path in Path("copy").rglob("*.safetensors"))
    assert error(ours("copy", BASE | SMALL), stock(model(), **SMALL)) < 1e-4


def test_weights_under_another_name_are_named(fastvideo, model):
    shutil.copytree(model(), "copy")
    Path("copy/vae/diffusion_pytorch_model.safetensors").rename("copy/vae/wan_vae.safetensors")
    assert "holds wan_vae.safetensors" in fastvideo("generate", model_path="copy", **BASE, status=2).stderr


@pytest.mark.parametrize("component", ["transformer", "vae", "text_encoder"])
@pytest.mark.parametrize("as_single_file", [False, True])
def test_weights_that_nothing_uses_are_named(model, caplog, component, as_single_file):
    shutil.copytree(model(), "copy")
    (path,) = Path("copy", component).glob("*.safetensors")
    save_file(load_file(path) | {"blocks.0.side_gate.weight": torch.ones(2, 2)}, path, {"format": "pt"})
    if as_single_file:
        ours(model(), BASE | SMALL | {f"{component}_path": path})
    else:
        ours("copy", BASE | SMALL)
    assert caplog.text.count("Not used") == 1
    assert "1 tensor(s) that fit nothing: blocks.0.side_gate.weight." in caplog.text
