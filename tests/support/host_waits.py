"""What would make the host wait for a GPU. It goes with `pretend_cuda`."""

from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.pretend_cuda import Disguised

aten = torch.ops.aten


class HostWaits(TorchDispatchMode):
    """`seen` gets "read", "blocking upload" or "upload" for each transfer between the host and the device."""

    def __init__(self):
        super().__init__()
        self.seen = []
        tolist = Disguised.tolist
        self._tolist = patch.object(Disguised, "tolist", lambda x: self.seen.append("read") or tolist(x))

    def __enter__(self):
        self._tolist.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._tolist.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op is aten._to_copy.default:
            self._copied(args[0], result, kwargs.get("non_blocking"))
        elif op is aten.copy_.default:
            self._copied(args[1], result, any(args[2:]))
        elif op is aten.index.Tensor and result.is_cuda:
            self.seen += ["blocking upload" for index in args[1] if index is not None and not index.is_cuda]
        elif op.__name__.startswith(("_local_scalar", "nonzero", "unique")) and args[0].is_cuda:
            self.seen.append("read")
        return result

    def _copied(self, source, target, non_blocking):
        if source.is_cuda and not target.is_cuda:
            self.seen.append("read")
        elif target.is_cuda and not source.is_cuda:
            self.seen.append("upload" if non_blocking else "blocking upload")
