"""Memory: HunyuanVideo-1.5's attention by tokens, and the host's while a model of 2 GB loads."""

import multiprocessing.forkserver
import resource
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil
import torch
from diffusers import WanTransformer3DModel
from torch.profiler import ProfilerActivity, profile

from fastvideo_cli.api.accelerate import accelerate_pipeline
from fastvideo_cli.jobs.resolve import resolve
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.mesh import Mesh
from fastvideo_cli.planning.weightless import (
    blank_embeddings,
    blank_job,
    describe,
    weightless_components,
    weightless_pipeline,
    with_layers,
)
from fastvideo_cli.weights.build import WeightSpec, build_transformer, empty_model
from fastvideo_cli.weights.files import folder_weights

CPU = torch.device("cpu")


def peak_of(work: Any) -> int:
    """The most bytes of tensors that `work` holds at once, by the profiler's record of the allocator."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"
    )  # type: ignore[union-attr]
    return int(torch.tensor([size for _, size in events]).cumsum(0).max())


def attention_memory() -> None:
    """One block of two heads, so that attention is what grows."""
    full = with_layers(describe("hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v"), 1)
    family = type(full)({**full.configs, "transformer": {**full.config, "num_attention_heads": 2}})
    transformer = empty_model(family.config)
    print("tokens  stock MB  ours MB")
    for frames in (5, 13, 29):
        job = blank_job(
            {"model_path": "x", "dtype": "fp32", "num_frames": frames, "num_inference_steps": 1, "guidance_scale": 1},
            family,
        )
        peaks = []
        for ours in (False, True):
            model = type(transformer).from_config(transformer.config)
            pipe = weightless_pipeline(weightless_components(family, job.settings), model, family, job, CPU)
            arguments = family.arguments(pipe, job.settings) | blank_embeddings(family, job.settings, CPU)
            pipe = accelerate_pipeline(pipe) if ours else pipe
            peaks.append(peak_of(lambda pipe=pipe, arguments=arguments: pipe(**arguments, output_type="latent")))
        print(f"{torch.Size(family.grid(job.settings)).numel():6}  {peaks[0] / 1e6:8.0f}  {peaks[1] / 1e6:7.0f}")


def load(family: Family, folder: Any, settings: dict[str, str]) -> None:
    empty_model(family.config)  # the imports are not the weights' doing
    before, resolved = psutil.Process().memory_info().rss, resolve({"model_path": "x", **settings}, family)
    model = build_transformer(WeightSpec(family.config, folder_weights(folder)), family, resolved, Mesh(CPU), CPU)
    held, growth = (
        sum(x.nbytes for x in model.parameters()),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before,
    )
    print(f"{settings}: {held / 1e9:.2f} GB held, growth {growth / held:.2f} times that")


def loading_memory() -> None:
    """Wan 1.3B, stored in fp32 as the Hub's is."""

    family = describe("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    with tempfile.TemporaryDirectory() as folder:
        model: WanTransformer3DModel = empty_model(family.config).to_empty(device="cpu")
        for weight in model.parameters():
            weight.view(-1).copy_(torch.randn(1 << 10).repeat(weight.numel() // 1024 + 1)[: weight.numel()])
        model.save_pretrained(folder, max_shard_size="1GB")
        del model, weight
        for settings in ({"dtype": "bf16"}, {"dtype": "bf16", "weight_dtype": "fp8"}):
            process = multiprocessing.get_context("forkserver").Process(
                target=load, args=(family, Path(folder), settings)
            )
            process.start()
            process.join()


if __name__ == "__main__":
    multiprocessing.get_context("forkserver").set_forkserver_preload(["__main__"])
    multiprocessing.forkserver.ensure_running()  # while this process is small, since a child inherits its peak
    parts = {"attention": attention_memory, "loading": loading_memory}
    for name in sys.argv[1:] or parts:
        parts[name]()
