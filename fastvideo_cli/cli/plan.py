"""`fastvideo plan` and `fastvideo calibrate`."""

import json
import os
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fastvideo_cli.cli.console import plain, print_table, say
from fastvideo_cli.cli.flags import AsJson, Configs, command
from fastvideo_cli.cli.imports import importing
from fastvideo_cli.messages import InputError, flag, gigabytes, notice
from fastvideo_cli.settings.overrides import LAYOUT, Overrides, fixed_window
from fastvideo_cli.settings.schema import REPEATS, Settings, having
from fastvideo_cli.settings.sources import gather

ASSUMED = {
    "cache_threshold": "What the step cache skips depends on the video. Assuming that it skips nothing.",
    "transformer_path": "The file is not read. Assuming the model's own weights; --weight-dtype fp8 is near an 8-bit "
    "file.",
    "attention_backend": "Attention is priced by the profile's efficiencies, whichever backend runs it.",
    "jobs": "The prediction is for one video with these settings.",
    "prompt_txt": "The prediction is for one video with these settings.",
}


@command(Settings.model_fields)
def plan(
    flags: Overrides,
    config: Configs = None,
    gpu: Annotated[
        str, typer.Option(metavar="NAME_OR_FILE", help="h100, h200, b200, a100, l40s, rtx4090, rtx5090, or a profile.")
    ] = "h100",
    as_json: AsJson = False,
) -> None:
    """Predict a run's time and memory in every exact layout, without a GPU or weights."""
    overrides = fixed_window(gather(config or (), flags))
    if "model_path" not in overrides:
        raise InputError("There is no model. Give --config, like wan2.2-t2v-a14b, or --model-path.")

    from fastvideo_cli.planning.profile import load_profile

    profile = load_profile(gpu)

    for name in (name for name in ASSUMED if overrides.get(name, "auto") not in ("auto", 0)):
        notice(ASSUMED[name])
    if "torch" not in sys.modules:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the few real tensors are small, and threads only wait on them
    with importing("torch"):
        from fastvideo_cli.planning.predict import Planner
        from fastvideo_cli.planning.weightless import describe

        planner = Planner(describe(overrides["model_path"]), profile, overrides)
    predictions = planner.predict_all()
    change, best = ([], predictions[0]) if predictions[0].fits else planner.smallest_change() or ([], None)
    words = ["fastvideo", "generate", *(word for name in config or () for word in ("--config", name))]
    words += _as_flags(
        {name: value for name, value in flags.items() if name not in LAYOUT and flag(name) not in change}
    )
    line = shlex.join([*words, *change, *best.flags, *_missing_inputs(overrides, planner.family)]) if best else None
    if as_json:
        print(
            json.dumps({"layouts": list(map(asdict, predictions)), "device": profile.name, "command": line}, indent=2)
        )
        return
    print(f"Predictions for {plain(profile.name)}, in seconds, without loading or compiling:")
    columns = ["attention", "linear", "exchange", "other", "offload", "encoding", "decoding"]
    rows = [
        [
            " ".join(one.flags[2:]),
            f"{one.seconds:.1f}",
            gigabytes(one.peak_memory_bytes),
            "yes" if one.fits else "no",
            gigabytes(one.host_memory_bytes),
            one.offload,
        ]
        + [f"{one.split[name]:.1f}" for name in columns]
        for one in predictions
    ]
    headings = [name.replace("offload", "moving") for name in columns]
    print_table([["layout", "total", "peak", "fits", "host", "offload", *headings], *rows])
    if best is None:
        print("\nNone fits, nor with offloading, 8-bit weights, eight times the GPUs or an eighth of the frames.")
        return
    if not predictions[0].fits:
        print(f"\nNone fits. The smallest change that does is {' '.join([*change, *best.flags])}:", end=" ")
        print(f"a predicted {best.seconds:.1f} s and {gigabytes(best.peak_memory_bytes)}.")
    if not profile.cpu and int(best.flags[1]) > profile.gpus_per_node:
        print("\nThat takes several nodes, so start it with scripts/torchrun_nodes.sh.")
    print(f"\n{plain(line or '')}")


def _as_flags(layer: Overrides) -> list[str]:
    words = []
    for name, value in layer.items():
        for item in value if name in having(REPEATS) else [value]:
            text = ",".join(map(str, item)) if isinstance(item, tuple) else str(item)
            words += [flag(name)] if item is True else [flag(name), text]
    return words


def _missing_inputs(overrides: Overrides, family: Any) -> list[str]:
    prompt = [] if overrides.keys() & {"prompt", "prompt_txt", "jobs"} else ["--prompt", "YOUR PROMPT"]
    return prompt + ["--image-path", "YOUR_IMAGE"] * (family.image == "required" and "image_path" not in overrides)


@command(("device", "overwrite"))
def calibrate(
    flags: Overrides,
    output_path: Annotated[Path | None, typer.Option(metavar="FILE", help="Default: standard output.")] = None,
) -> None:
    """Measure this machine, in about a minute, as a profile for `fastvideo plan --gpu FILE`."""
    import yaml

    from fastvideo_cli.cli.ranks import on_ranks
    from fastvideo_cli.jobs.resolve import resolve_machine
    from fastvideo_cli.outputs.files import check_new, write_bytes
    from fastvideo_cli.parallel.devices import check_device
    from fastvideo_cli.planning import calibrate as calibration

    device = resolve_machine({"model_path": ""} | flags)["device"]
    check_device(device, 1)
    if output_path:
        check_new(output_path, flags.get("overwrite", False), inputs=[])
    say("Measuring. Keep the machine idle for a minute.")
    profile = calibration.calibrate(device, on_ranks).model_dump(exclude_none=True)
    as_json = output_path and output_path.suffix.lower() == ".json"
    text = json.dumps(profile, indent=2) + "\n" if as_json else yaml.safe_dump(profile, sort_keys=False)
    if output_path:
        write_bytes(output_path, text.encode())
    print(output_path or text.rstrip())
