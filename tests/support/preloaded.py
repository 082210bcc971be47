"""What the fork server imports once, for every rank that tests start."""

import gc
from importlib import import_module

from tests.support import tiny

for name in ("pytest", "tests.support.oracle", "fastvideo_cli.cli.running", "torch.distributed.fsdp", "torch._dynamo"):
    import_module(name)
for name in ("wan-i2v", "cog-5b-i2v", "hunyuan", "hunyuan-1.5", "ltx", "sana"):
    tiny.build(name)  # diffusers and transformers import a class when it is first used
gc.freeze()
