"""What the fork server does once, for every rank that tests start."""

import gc
import tempfile
from importlib import import_module

from fastvideo_cli import VideoGenerator
from tests.support import tiny

for name in ("pytest", "tests.support.oracle", "fastvideo_cli.cli.running", "torch.distributed.fsdp", "torch._dynamo"):
    import_module(name)
for name in ("wan-i2v", "cog-5b-i2v", "hunyuan", "hunyuan-1.5", "ltx", "sana"):
    tiny.build(name)  # diffusers and transformers import a class when it is first used
# A process's first load takes twice as long as its second. Writing a video would start threads, which no fork survives.
with tempfile.TemporaryDirectory() as folder:
    tiny.build("wan").save_pretrained(folder)
    VideoGenerator.from_pretrained(folder, device="cpu")
gc.freeze()
