"""A stock pipeline encodes its inputs in mid-call. With these components, the first rank does that for all."""

from types import SimpleNamespace

import torch
from torch import Tensor, nn

from fastvideo_cli.denoise.offload import Offload
from fastvideo_cli.denoise.wrapper import Wrapper
from fastvideo_cli.engine.components import Components
from fastvideo_cli.engine.onednn import onednn_convolutions
from fastvideo_cli.parallel.mesh import Mesh


def image_encoders_on_rank0(components: Components, mesh: Mesh, offload: Offload) -> Components:
    wrapped: Components = {"vae": VAEOnRank0(components["vae"], mesh)}
    if "image_encoder" in components:
        wrapped["image_encoder"] = ImageEncoderOnRank0(components["image_encoder"], mesh, offload)
    return wrapped


def encoder_output(moments: Tensor) -> object:
    """What a VAE's `encode` returns, from the means and log-variances along the channels."""
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
    from diffusers.models.modeling_outputs import AutoencoderKLOutput

    return AutoencoderKLOutput(DiagonalGaussianDistribution(moments))


class VAEOnRank0(Wrapper):
    def __init__(self, vae: nn.Module, mesh: Mesh) -> None:
        super().__init__(vae)
        self.mesh = mesh

    def encode(self, pixels: Tensor) -> object:
        moments = self.mesh.replica.run_on_rank0(lambda: self._moments(pixels), self.mesh.device)
        return encoder_output(moments.to(pixels.dtype))

    def _moments(self, pixels: Tensor) -> Tensor:
        vae = self.module
        with onednn_convolutions(self.mesh.device):
            return vae.encode(pixels.to(vae.dtype)).latent_dist.parameters


class ImageEncoderOnRank0(nn.Module):
    """The other ranks have no encoder."""

    dtype = torch.float32

    def __init__(self, encoder: nn.Module | None, mesh: Mesh, offload: Offload) -> None:
        super().__init__()
        self.encoder = encoder
        self.mesh = mesh
        self.offload = offload
        self.device = mesh.device

    def forward(self, pixel_values: Tensor, output_hidden_states: bool) -> SimpleNamespace:
        states = self.mesh.replica.run_on_rank0(lambda: self._last_hidden_states(pixel_values), self.device)
        return SimpleNamespace(hidden_states=states)

    def _last_hidden_states(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        """Pipelines read the last layer's, or the one before."""
        assert self.encoder is not None
        with self.offload.using(self.encoder):
            output = self.encoder(pixel_values.to(self.offload.encoder_device), output_hidden_states=True)
        return output.hidden_states[-2:]
