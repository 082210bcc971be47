"""Cast stored weights on the device that will hold them."""

import torch
from torch import Tensor

PIECE_BYTES = 64 << 20  # the most that the device holds in the stored dtype


def upload(stored: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return a copy on `device`, in `dtype`. `Tensor.to` would cast it on the host, which is far slower."""
    if stored.device == device or stored.dtype == dtype:
        return stored.to(device, dtype, copy=True)
    result = torch.empty(stored.shape, dtype=dtype, device=device)
    length = PIECE_BYTES // stored.itemsize
    for piece, slot in zip(stored.reshape(-1).split(length), result.view(-1).split(length)):
        slot.copy_(piece.to(device))
    return result


class CastOnDevice(Tensor):
    """A stored tensor for transformers' loader, which chooses each tensor's dtype and then calls `to` once."""

    def to(self, device: torch.device, dtype: torch.dtype | None) -> Tensor:  # type: ignore[override]
        return upload(self.as_subclass(Tensor), torch.device(device), dtype or self.dtype)
