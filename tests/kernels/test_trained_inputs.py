"""8-bit attention on the q, k and v of a trained model, whose outliers random inputs lack."""

import os
import subprocess
import sys

import pytest
import torch

from scripts.benchmarks.attention_precision import MODEL, errors, mean_errors, trained_layers

UNREACHABLE = 75
DOWNLOAD = f"""
from huggingface_hub import errors, snapshot_download
try:
    print(snapshot_download({MODEL!r}, allow_patterns=["config.json", "model.safetensors"]))
except errors.LocalEntryNotFoundError:
    raise SystemExit({UNREACHABLE})
"""


@pytest.fixture(scope="module")
def layers():
    # This process is offline, and the Hub's client reads that setting only when it is imported.
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    result = subprocess.run([sys.executable, "-c", DOWNLOAD], env=online, capture_output=True, text=True)
    if result.returncode == UNREACHABLE:
        pytest.skip(f"needs {MODEL}, and the Hub is unreachable")
    assert result.returncode == 0, result.stderr
    layers = trained_layers(result.stdout.strip())
    assert len(layers) == 12 and layers[0].shape[2] > 1000
    return layers


def assert_int8_scores_halve_the_error(by_layer):
    mean = mean_errors(by_layer)
    assert mean["int8-fp8"] <= mean["fp8"] / 2
    assert all(layer["int8"] < layer["int8-fp8"] < layer["fp8"] for layer in by_layer)


@pytest.mark.slow
def test_int8_scores_halve_the_error_of_fp8(layers):
    assert_int8_scores_halve_the_error([errors(qkv, "sdpa") for qkv in layers])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9), reason="needs fp8")
def test_they_do_so_in_the_triton_kernel_too(layers):
    assert_int8_scores_halve_the_error([errors(qkv.cuda().bfloat16(), "triton") for qkv in layers])
