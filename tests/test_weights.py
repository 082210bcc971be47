"""LoRAs, single files, 8-bit weights, few steps and offloading, against stock diffusers on plain weights."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from safetensors.torch import save_file

import pretend_cuda
from fastvideo_cli import VideoGenerator
from fastvideo_cli.engine import engine
from fastvideo_cli.jobs.memory import Footprint
from fastvideo_cli.parallel import devices
from oracle import BASE, TILE, call, error, latents_of, ours, record, stock, stock_pipeline
from ranks import on_ranks
from variants import VARIANTS

SMALL = {"height": 48, "width": 80, "num_frames": 9}
LAYERS = [
    "blocks.0.attn1.to_q",
    "blocks.1.attn1.to_out.0",
    "blocks.0.attn2.to_k",
    "blocks.1.ffn.net.0.proj",
    "proj_out",
]
WAN_NAMES = {
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])\b": r"\1",
    r"ffn\.net\.0\.proj": "ffn.0",
    r"ffn\.net\.2": "ffn.2",
    r"norm2": "norm3",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
}


def original(name):
    for pattern, replacement in WAN_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


# The module's name in the file, the names of its two factors, and whether it states alpha.
STYLES = {
    "diffusers": (lambda name: f"transformer.{name}", "lora_A.weight", "lora_B.weight", False),
    "peft": (lambda name: f"base_model.model.{name}", "lora_A.weight", "lora_B.weight", False),
    "comfy": (lambda name: f"diffusion_model.{original(name)}", "lora_down.weight", "lora_up.weight", True),
    "diffusion-pipe": (lambda name: f"diffusion_model.{original(name)}", "lora_A.weight", "lora_B.weight", False),
    "diffsynth": (original, "lora_A.default.weight", "lora_B.default.weight", False),
    "kohya": (lambda name: "lora_unet_" + original(name).replace(".", "_"), "lora_down.weight", "lora_up.weight", True),
    "onetrainer": (
        lambda name: "lora_transformer_" + name.replace(".", "_"),
        "lora_down.weight",
        "lora_up.weight",
        True,
    ),
}


def write_lora(path, transformer, style="comfy", layers=LAYERS, size=0.3, **more):
    """Gives what it adds to each weight."""
    rename, down_name, up_name, has_alpha = STYLES[style]
    tensors, changes, random = more, {}, torch.Generator().manual_seed(len(path))
    for layer in layers:
        weight = transformer.get_submodule(layer).weight.detach()
        up, down = torch.randn(len(weight), 4, generator=random), torch.randn(4, weight.shape[1], generator=random)
        up *= size * weight.norm() / (up @ down).norm()
        changes[f"{layer}.weight"] = up @ down
        tensors |= {f"{rename(layer)}.{down_name}": down, f"{rename(layer)}.{up_name}": up * (2 if has_alpha else 1)}
        if has_alpha:
            tensors[f"{rename(layer)}.alpha"] = torch.tensor(2.0)
    save_file(tensors, path)
    return changes


def merge(transformer, changes, scale=1.0):
    for name, change in changes.items():
        transformer.get_parameter(name).data += scale * change


@pytest.mark.parametrize("style", STYLES)
def test_loras_equal_weights_merged_by_hand(model, style, caplog):
    pipe = stock_pipeline(model("wan-experts"))
    plain = call(pipe, **SMALL)
    paths = [
        ("a.safetensors", pipe.transformer, 0.5),
        ("bb.safetensors", pipe.transformer, -1),
        ("ccc.safetensors", pipe.transformer_2, 2),
    ]
    for changes, (_, expert, scale) in zip([write_lora(path, expert, style) for path, expert, _ in paths], paths):
        merge(expert, changes, scale)
    loras = {
        "lora_path": ["a.safetensors", "bb.safetensors"],
        "lora_scale": [0.5, -1],
        "lora_path_2": "ccc.safetensors",
    }
    result = ours(model("wan-experts"), BASE | SMALL | loras | {"lora_scale_2": 2})
    assert error(result, call(pipe, **SMALL)) < 1e-4 < 1e-2 < error(result, plain)
    assert "(high noise) gets a.safetensors at 0.5, bb.safetensors at -1" in caplog.text
    assert "(low noise) gets ccc.safetensors at 2" in caplog.text and "Not applied" not in caplog.text


@pytest.mark.parametrize("name", ["cog-5b", "hunyuan", "hunyuan-1.5", "ltx", "sana"])
def test_a_lora_that_diffusers_saved_applies_to_any_family(model, name):
    from peft import LoraConfig

    variant = VARIANTS[name]
    pipe = variant.load(model(name))
    plain = variant.stock(pipe)
    pipe.transformer.add_adapter(
        LoraConfig(r=4, lora_alpha=12, target_modules=["to_q", "to_v"], init_lora_weights=False)
    )
    pipe.transformer.save_lora_adapter(".", weight_name="l.safetensors")
    result = ours(model(name), variant.ours() | {"lora_path": "l.safetensors"})
    assert error(result, variant.stock(pipe)) < 1e-4 < 1e-2 < error(result, plain)


def test_a_hunyuan_lora_on_the_fused_projection_is_split(model):
    variant = VARIANTS["hunyuan"]
    pipe, up, down = variant.load(model("hunyuan")), 0.1 * torch.randn(144, 2), torch.randn(2, 48)
    name = "lora_unet_double_blocks_0_img_attn_qkv"
    save_file({f"{name}.lora_up.weight": up, f"{name}.lora_down.weight": down}, "l.safetensors")
    merge(
        pipe.transformer,
        {f"transformer_blocks.0.attn.to_{x}.weight": rows for x, rows in zip("qkv", (up @ down).chunk(3))},
    )
    assert error(ours(model("hunyuan"), variant.ours() | {"lora_path": "l.safetensors"}), variant.stock(pipe)) < 1e-4


def test_a_lora_that_fits_in_part_applies_the_rest_and_says_so(model, caplog):
    pipe, bias, norm = stock_pipeline(model()), torch.randn(48), torch.randn(48)
    more = {"blocks.0.self_attn.v.diff_b": bias, "blocks.1.norm3.diff": norm, "blocks.0.diff_m": torch.ones(1, 6, 48)}
    more |= {
        "blocks.0.cross_attn.k_img.lora_up.weight": torch.ones(48, 2),
        "blocks.0.cross_attn.k_img.lora_down.weight": torch.ones(2, 48),
    }
    changes = write_lora("l.safetensors", pipe.transformer, **more)
    merge(pipe.transformer, changes | {"blocks.0.attn1.to_v.bias": bias, "blocks.1.norm2.weight": norm})
    assert error(ours(model(), BASE | SMALL | {"lora_path": "l.safetensors"}), call(pipe, **SMALL)) < 1e-4
    assert "3 key(s)" in caplog.text and "k_img" in caplog.text and "diff_m" in caplog.text


def write_single_file(kind, transformer):
    """In Wan's own names. The transformer is left with the file's values."""
    tensors, writer = {}, gguf.GGUFWriter("t.gguf", "wan")
    for name, x in transformer.state_dict().items():
        own, quantised = original(name), x.ndim == 2 and x.shape[1] % 32 == 0
        if kind == "fp8" and x.ndim == 2:
            scale = x.abs().max() / 448
            tensors[own], tensors[own.replace(".weight", ".scale_weight")] = (x / scale).to(torch.float8_e4m3fn), scale
            x.copy_(tensors[own].float() * scale)
        elif kind == "gguf" and quantised:
            data = gguf.quantize(x.numpy(), gguf.GGMLQuantizationType.Q8_0)
            writer.add_tensor(own, data, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
            x.copy_(torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType.Q8_0)))
        else:
            tensors[own] = x.clone()
            writer.add_tensor(own, tensors[own].numpy())
    if kind != "gguf":
        save_file({f"model.diffusion_model.{name}": x for name, x in tensors.items()}, "t.SafeTensors")
        return "t.SafeTensors"
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return "t.gguf"


@pytest.mark.parametrize("kind", ["fp32", "fp8", "gguf"])
def test_a_single_file_equals_its_dequantised_weights_and_takes_a_lora(model, kind):
    pipe = stock_pipeline(model("wan-two-heads"))
    pipe.transformer.proj_out.weight.data *= 1.5
    shutil.copytree(
        model("wan-two-heads"),
        "folder",
        ignore=lambda folder, _: ["diffusion_pytorch_model.safetensors"] * folder.endswith("transformer"),
    )
    settings = BASE | SMALL | {"transformer_path": write_single_file(kind, pipe.transformer)}
    generator = VideoGenerator.from_pretrained("folder", **settings)
    assert error(latents_of(generator), call(pipe, **SMALL)) < 1e-4
    assert generator._engine.components["transformer"].blocks[0].ffn.net[2].weight.itemsize == (
        4 if kind == "fp32" else 1
    )

    diff = 0.05 * torch.randn(32, 64)
    changes = write_lora("l.safetensors", pipe.transformer, **{"blocks.0.ffn.2.diff": diff})
    merge(pipe.transformer, changes | {"blocks.0.ffn.net.2.weight": diff})
    result = on_ranks(
        2, pretend_cuda.on_pretend_gpu, "folder", settings | {"lora_path": "l.safetensors", "sp_size": 2}
    )[0]
    assert error(result, call(pipe, **SMALL)) < 1e-4


def test_a_small_lora_survives_fp8(model):
    changes = write_lora(
        "l.safetensors", stock_pipeline(model("wan-many-heads")).transformer, layers=LAYERS[1:4], size=0.01
    )

    def held(**settings):
        transformer = VideoGenerator.from_pretrained(
            model("wan-many-heads"), weight_dtype="fp8", **settings
        )._engine.components["transformer"]
        layers = [transformer.get_submodule(name.replace("to_k", "to_k.layer")) for name in LAYERS[1:4]]
        assert {layer.weight.dtype for layer in layers} == {torch.float8_e4m3fn}
        return torch.cat([layer(torch.eye(layer.weight.shape[1])).sub(layer.bias).T.flatten() for layer in layers])

    wanted = torch.cat([change.flatten() for change in changes.values()])
    assert (held(lora_path="l.safetensors") - held()) @ wanted / (wanted @ wanted) > 0.9
    assert 1e-4 < error(ours(model(), BASE | SMALL | {"weight_dtype": "fp8"}), stock(model(), **SMALL)) < 0.3


def timesteps_seen(folder, **settings):
    generator, seen = (
        VideoGenerator.from_pretrained(folder, prompt="a fox", max_sequence_length=8, **SMALL, **settings),
        [],
    )
    for name in ("transformer", "transformer_2"):
        if expert := generator._engine.components.get(name):
            expert.register_forward_pre_hook(lambda _, args: seen.append(args[1].item()))
    return latents_of(generator), seen


def test_four_steps_makes_four_calls_at_lightnings_timesteps(model):
    assert timesteps_seen(model("wan-experts"), config="four-steps")[1] == pytest.approx(
        [1000, 937.5, 833.3, 625], abs=0.05
    )
    assert record()["settings"]["scheduler"] == "euler"
    assert timesteps_seen(model(), config="four-steps", scheduler="unipc")[1][1] == 937.5


@pytest.mark.parametrize("scheduler", ["euler", "dmd"])
def test_few_step_schedulers_follow_their_definitions(model, scheduler):
    pipe, random = stock_pipeline(model()), torch.Generator().manual_seed(1024)
    with torch.no_grad():
        text = pipe.encode_prompt("a fox", do_classifier_free_guidance=False, max_sequence_length=8)[0]
        x = torch.randn(1, 4, 3, 6, 10, generator=random)
        for now, then in [(1.0, 0.757), (0.757, 0.522), (0.522, 0.0)]:
            velocity = pipe.transformer(x, torch.tensor([1000 * now]), text).sample
            noise = torch.randn(x.shape, generator=random) if scheduler == "dmd" else x + (1 - now) * velocity
            x = (1 - then) * (x - now * velocity) + then * noise
    assert error(timesteps_seen(model(), scheduler=scheduler, timesteps="1000,757,522", guidance_scale=1)[0], x) < 1e-4


def test_another_scheduler_keeps_the_models_shift(model):
    pipe = stock_pipeline(model())
    pipe.scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    assert error(ours(model(), BASE | SMALL | {"scheduler": "euler"}), call(pipe, **SMALL)) < 1e-4


def offloaded(folder, settings, videos):
    """The latents, and the parts on the device whenever a block runs."""
    pretend_cuda.install()
    generator = VideoGenerator.from_pretrained(folder, device="cuda", dtype="fp32", **settings)
    parts, seen = generator._engine.components, set()
    watched = {name: parts[name] for name in ("text_encoder", "transformer", "transformer_2") if parts[name]}
    watched["second block"] = parts["transformer"].blocks[1]
    for name in ("transformer", "transformer_2"):
        parts[name].blocks[0].ffn.register_forward_hook(
            lambda *_: seen.add(
                tuple(name for name, part in watched.items() if any(x.is_cuda for x in part.parameters()))
            )
        )
    return [latents_of(generator, **video) for video in videos], seen


@pytest.mark.parametrize(("offload", "size"), [("model", 1), ("block", 2)])
def test_two_offloaded_videos_with_a_lora_equal_separate_runs(model, offload, size):
    folder = model("wan-experts-i2v")
    write_lora("l.safetensors", stock_pipeline(folder).transformer)
    settings = VARIANTS["wan-experts-i2v"].ours() | {
        "lora_path": "l.safetensors",
        "weight_dtype": "fp8",
        "window": (1, 1, 1),
        "tile": TILE,
    }
    videos = [{"seed": 1}, {"prompt": "a cat"}]
    results, seen = on_ranks(size, offloaded, folder, settings | {"offload": offload, "sp_size": size}, videos)[0]
    assert max(error(result, ours(folder, settings | video)) for result, video in zip(results, videos)) < 1e-4
    assert seen == {("transformer", "second block")[: 1 + (offload == "model")], ("transformer_2",)}


@pytest.mark.gpu
@pytest.mark.parametrize("offload", ["model", "block"])
def test_offloading_on_a_gpu(model, offload):
    settings = BASE | {"device": "cuda", "dtype": "fp32", "cache_threshold": 0.5, "num_inference_steps": 8}
    expected = ours(model("wan-experts"), settings | {"offload": "none"})
    assert (
        max(error(result, expected) for result in ours(model("wan-experts"), settings | {"offload": offload}, {}, {}))
        < 1e-5
    )


def test_auto_takes_the_least_offloading_that_fits():
    size = Footprint(experts=(14, 14), encoders=11, vae=1, activations=4)
    assert [size.offload(free) for free in (80, 24, 16)] == ["none", "model", "block"]


def test_a_small_host_gets_a_warning(model, monkeypatch, caplog):
    monkeypatch.setattr(devices, "host_memory", lambda: 1000)
    VideoGenerator.from_pretrained(model())
    assert "The host has 0.0 GB" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_path": "other.safetensors"}, "No key of the LoRA"),
        ({"lora_path": "none.safetensors"}, "is no file"),
        ({"lora_path": "l.pt"}, "Pickles are never loaded"),
        ({"lora_path": "owner/repo/l.safetensors"}, "could not be fetched"),
        ({"lora_path": ["other.safetensors"] * 2, "lora_scale": 1}, "2 of --lora-path and 1 of --lora-scale"),
        ({"lora_path_2": "other.safetensors"}, "second expert"),
        ({"transformer_path": "other.safetensors"}, "lack"),
        ({"transformer_path": "cut.gguf"}, "cut short"),
        ({"timesteps": "500,1000"}, "falling"),
        ({"timesteps": "1000,500", "flow_shift": 3}, "has no meaning"),
        ({"sp_size": 2, "shard_weights": True, "offload": "block"}, "cannot be combined with --offload block"),
    ],
)
def test_weights_that_cannot_work_are_refused_before_loading(fastvideo, model, monkeypatch, settings, message):
    monkeypatch.setattr(engine, "load_components", None)
    save_file({"x.lora_A.weight": torch.ones(1, 1), "x.lora_B.weight": torch.ones(1, 1)}, "other.safetensors")
    np.zeros(9).tofile("cut.gguf"), np.zeros(9).tofile("l.pt")
    assert message in fastvideo("generate", model_path=model(), prompt="a fox", **settings, status=2).stderr


def test_four_steps_drops_the_presets_guidance(fastvideo):
    result = fastvideo("generate", config=["wan2.2-t2v-a14b", "four-steps"], prompt="a fox", dry_run=True)
    settings = json.loads(result.stdout)
    assert [settings[name] for name in ("num_inference_steps", "guidance_scale_2", "negative_prompt", "height")] == [
        4,
        None,
        None,
        720,
    ]
