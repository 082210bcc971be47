"""Each model variant at a size whose tokens do not divide, with the way that stock diffusers is called for it."""

from dataclasses import dataclass, field

import diffusers
import numpy as np
import torch
from PIL import Image

from tests.support.oracle import BASE, GRID, Masked, stock_pipeline


@dataclass(frozen=True)
class Variant:
    model: str
    settings: dict = field(default_factory=dict)
    grid: tuple = GRID
    images: tuple = ()
    pipeline: str | None = None  # where stock needs another class than the folder's

    def ours(self):
        settings = BASE | self.settings
        for seed, name in enumerate(self.images):
            pixels = np.random.default_rng(seed).integers(0, 256, (settings["height"], settings["width"], 3), np.uint8)
            Image.fromarray(pixels).save(f"{name}.png")
        return settings | {f"{name}_path": f"{name}.png" for name in self.images}

    def load(self, folder, **options):
        if self.pipeline is None:
            return stock_pipeline(folder, **options)
        pipe = getattr(diffusers, self.pipeline).from_pretrained(folder, **options)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def stock(self, pipe, output_type="latent", **more):
        arguments = {name: value for name, value in self.ours().items() if not name.endswith("_path")}
        arguments |= {name: Image.open(f"{name}.png") for name in self.images}
        if self.model == "hunyuan":
            arguments["true_cfg_scale"] = arguments["guidance_scale"]
            arguments["guidance_scale"] = arguments.pop("embedded_cfg_scale")
        if self.model == "hunyuan-1.5":
            del arguments["guidance_scale"]
            pipe.tokenizer_max_length = arguments.pop("max_sequence_length")
        if self.model == "sana":
            arguments |= {"frames": arguments.pop("num_frames"), "use_resolution_binning": False}
        if pipe.vae.config.get("timestep_conditioning"):
            arguments |= {"decode_timestep": 0.05, "decode_noise_scale": 0.025}
        if "fps" in arguments:
            arguments["frame_rate"] = arguments.pop("fps")
        return pipe(**arguments | more, generator=torch.Generator().manual_seed(1024), output_type=output_type).frames

    def masked(self, windows, tile):
        batched = self.model.startswith(("cog", "ltx"))
        return Masked(windows, self.grid, tile, 1 if batched else 2, text_first=self.model.startswith("cog"))


IMAGE, BOTH = ("image",), ("image", "last_image")
SMALL = {"height": 48, "width": 80, "num_frames": 9}
DOUBLE = {"height": 96, "width": 160, "num_frames": 9}
FEW = (3, 3, 5)
LTX = {"height": 96, "width": 160, "num_frames": 17, "fps": 12}
VARIANTS = {
    "wan-i2v": Variant("wan-i2v", SMALL | {"max_sequence_length": 512}, FEW, IMAGE),
    "wan-first-last": Variant("wan-first-last", SMALL | {"max_sequence_length": 512}, FEW, BOTH),
    "wan-experts": Variant("wan-experts", SMALL | {"guidance_scale_2": 2.0}, FEW),
    "wan-experts-i2v": Variant("wan-experts-i2v", SMALL, FEW, BOTH),
    "wan-ti2v": Variant("wan-ti2v", DOUBLE, FEW),
    "wan-ti2v-image": Variant("wan-ti2v", DOUBLE, FEW, IMAGE, "WanImageToVideoPipeline"),
    "cog-2b": Variant("cog-2b", SMALL, FEW),
    "cog-5b": Variant("cog-5b", SMALL, FEW),
    "cog-5b-i2v": Variant("cog-5b-i2v", images=IMAGE),
    "cog-1.5": Variant("cog-1.5", SMALL | {"num_frames": 17}, FEW),
    "cog-1.5-i2v": Variant("cog-1.5-i2v", SMALL | {"num_frames": 17}, FEW, IMAGE),
    # Its preamble has 95 real tokens and about 120 of ours, so the text is part prompt and part padding.
    "hunyuan": Variant("hunyuan", SMALL | {"embedded_cfg_scale": 5.0, "max_sequence_length": 40}, FEW),
    "hunyuan-1.5": Variant("hunyuan-1.5", SMALL | {"prompt": 'a red fox "cat"'}, FEW),
    "ltx": Variant("ltx", LTX, FEW),
    "ltx-image": Variant("ltx-timed-vae", LTX, FEW, IMAGE, "LTXImageToVideoPipeline"),
    "ltx-condition": Variant("ltx-condition", LTX, FEW, IMAGE),
    "sana": Variant("sana", {"height": 64, "width": 96, "num_frames": 9}, (3, 4, 6)),
}
FAMILIES = ["wan-i2v", "wan-ti2v-image", "cog-1.5-i2v", "hunyuan", "hunyuan-1.5", "ltx-image", "sana"]
