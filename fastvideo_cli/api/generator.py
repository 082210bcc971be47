"""The Python interface to a loaded model."""

import os
from collections.abc import Sequence
from typing import Any

from fastvideo_cli.engine.engine import Engine
from fastvideo_cli.jobs.backend import check_backend
from fastvideo_cli.jobs.model import Model
from fastvideo_cli.jobs.resolve import resolve_machine
from fastvideo_cli.messages import InputError, notice
from fastvideo_cli.models.checkpoint import open_checkpoint
from fastvideo_cli.parallel.devices import check_device, claim_device
from fastvideo_cli.parallel.layout import local_ranks
from fastvideo_cli.parallel.mesh import init_mesh, init_world, require_launcher
from fastvideo_cli.settings.overrides import Overrides, read_keywords
from fastvideo_cli.settings.schema import Batch
from fastvideo_cli.settings.sources import gather

Source = str | os.PathLike


def _refuse_batches(overrides: Overrides) -> None:
    if names := [name for name in (*Batch.model_fields, "dp_size") if overrides.get(name, 1) != 1]:
        raise InputError(
            f"{names[0]} is for batches, which the command makes. In Python, call generate_video in a loop."
        )


class VideoGenerator:
    """Loads a model once and makes videos with it. Under torchrun, every rank makes the same calls."""

    _model: Model
    _engine: Engine

    @classmethod
    def from_pretrained(
        cls, model_path: Source | None = None, *, config: Source | Sequence[Source] = (), **settings: Any
    ) -> "VideoGenerator":
        """Settings have the flags' names, with underscores. They become the defaults of every video."""
        overrides = resolve_machine(gather(config, read_keywords({"model_path": model_path, **settings})))
        _refuse_batches(overrides)
        require_launcher(overrides["num_gpus"])
        check_device(overrides["device"], local_ranks(overrides["num_gpus"]))
        self, device = cls(), claim_device(overrides["device"])
        model = self._model = Model.open(open_checkpoint(overrides["model_path"]), overrides)
        model.check_ranks_agree(init_world(device))
        check_backend(model.settings, model.family, device)
        model.fetch()
        init_world(device).all_gather_object(None)  # a slow download is waited for here, where waiting has no limit
        self._engine = Engine(model, init_mesh(device, model.settings))
        return self

    def generate_video(self, prompt: str | None = None, **settings: Any) -> str:
        """Make one video, unless it is there already, and return its path."""
        layer = read_keywords({"prompt": prompt, **settings})
        _refuse_batches(layer)
        video, record = self._engine.make(self._engine.mesh.replica.run_on_rank0(lambda: self._model.job(layer)))
        if record is None:
            notice(f"{video} is already made with these settings. Pass overwrite=True to make it again.")
        return str(video)
