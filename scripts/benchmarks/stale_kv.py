"""PSNR of stale and frozen keys against fresh ones, on the demo model with dense attention and a ring of 2.

torchrun --nproc-per-node 2 scripts/benchmarks/stale_kv.py
"""

import torch
from quality import DEMO_PROMPTS, psnr, run

from fastvideo_cli import VideoGenerator

generator = VideoGenerator.from_pretrained(config="demo", attention="dense", ring_degree=2)
videos = [{"prompt": prompt, "seed": 100 + number} for number, prompt in enumerate(DEMO_PROMPTS)][::6]
exact = [run(generator, video)[0] for video in videos]
for mode in ("stale", "frozen"):
    decibels = psnr([run(generator, video | {"kv_exchange": mode})[0] for video in videos], exact)
    if torch.distributed.get_rank() == 0:
        print(f"{mode}: {decibels:.1f} dB")
