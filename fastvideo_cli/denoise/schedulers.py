"""The scheduler of one video."""

import inspect
from functools import wraps
from typing import Any

import numpy as np
import torch

from fastvideo_cli.jobs.resolve import shift_key
from fastvideo_cli.models.family import Family
from fastvideo_cli.settings.schema import Settings

# So that nothing bends the noise levels that `--timesteps` names.
UNSHIFTED = {"shift": 1.0, "flow_shift": 1.0, "use_dynamic_shifting": False, "shift_terminal": None}
UNSHIFTED |= dict.fromkeys(("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"), False)


def make_scheduler(stock: Any, family: Family, settings: Settings, generator: torch.Generator) -> Any:
    from diffusers import CogVideoXDPMScheduler, FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

    kind, options = type(stock), dict[str, Any]()
    if settings.scheduler == "unipc":
        kind, options = UniPCMultistepScheduler, {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
    elif settings.scheduler == "dpm":
        kind, options = CogVideoXDPMScheduler, {"timestep_spacing": "trailing"}
    elif settings.scheduler:
        # DMD predicts the clean latents at each step, and adds fresh noise for the next.
        kind, options = FlowMatchEulerDiscreteScheduler, {"stochastic_sampling": settings.scheduler == "dmd"}
    if settings.timesteps:
        options |= UNSHIFTED
    elif shift_key(family):
        options |= {"shift": settings.flow_shift, "flow_shift": settings.flow_shift}
    known = inspect.signature(kind).parameters
    scheduler = kind.from_config(stock.config, **{name: value for name, value in options.items() if name in known})
    if settings.timesteps:
        _fix_timesteps(scheduler, settings.timesteps)
    if "generator" in inspect.signature(scheduler.step).parameters:
        _seed_steps(scheduler, generator)
    return scheduler


def _fix_timesteps(scheduler: Any, timesteps: tuple[float, ...]) -> None:
    """Most pipelines take no timesteps, and UniPC would round them down."""
    stock = scheduler.set_timesteps

    @wraps(stock)
    def set_timesteps(*_: Any, device: torch.device, **__: Any) -> None:

        stock(sigmas=np.array(timesteps) / scheduler.config.num_train_timesteps, device=device)
        scheduler.timesteps = torch.tensor(timesteps).to(device)

    scheduler.set_timesteps = set_timesteps


def _seed_steps(scheduler: Any, generator: torch.Generator) -> None:
    """Most pipelines leave a step's noise to the global generator, which differs between ranks and runs."""
    stock = scheduler.step
    scheduler.step = wraps(stock)(lambda *args, **kwargs: stock(*args, **kwargs | {"generator": generator}))
