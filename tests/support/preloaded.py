"""What the fork server does once, for every rank that tests start."""

import gc
import tempfile
from contextlib import chdir
from importlib import import_module

from tests.support import oracle, tiny

for name in ("pytest", "fastvideo_cli.cli.running", "torch.distributed.fsdp", "torch._dynamo"):
    import_module(name)
for name in ("wan-i2v", "cog-5b-i2v", "hunyuan", "hunyuan-1.5", "ltx", "sana"):
    tiny.build(name)  # diffusers and transformers import a class when it is first used
with tempfile.TemporaryDirectory() as folder, chdir(folder):
    tiny.build("wan").save_pretrained("wan")
    oracle.ours_decoded("wan", oracle.BASE)  # a process's first video takes twice as long as its second
gc.freeze()
