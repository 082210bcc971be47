"""The Python interface to a loaded model."""

import os
from collections.abc import Sequence

from fastvideo_cli.engine.engine import Engine
from fastvideo_cli.engine.events import Event, Notice
from fastvideo_cli.jobs.backend import check_backend
from fastvideo_cli.jobs.model import Model
from fastvideo_cli.jobs.resolve import resolve_machine
from fastvideo_cli.messages import InputError, log, notice
from fastvideo_cli.models.checkpoint import open_checkpoint
from fastvideo_cli.parallel.devices import check_device, claim_device
from fastvideo_cli.parallel.layout import local_ranks
from fastvideo_cli.parallel.mesh import init_mesh, init_world, require_launcher
from fastvideo_cli.settings.overrides import Overrides, read_keywords
from fastvideo_cli.settings.schema import Batch
from fastvideo_cli.settings.sources import merge_configs

Source = str | os.PathLike


class VideoGenerator:
    """Loads a model once and makes videos with it. Under torchrun, every rank makes the same calls."""

    _engine: Engine

    @classmethod
    def from_pretrained(
        cls, model_path: Source | None = None, *, config: Source | Sequence[Source] = (), **settings: object
    ) -> "VideoGenerator":
        """Settings have the flags' names, with underscores. They become the defaults of every video."""
        keywords = read_keywords({"model_path": model_path, **settings})
        overrides = resolve_machine(merge_configs(config, keywords))
        _refuse_batches(overrides)
        require_launcher(overrides["num_gpus"])
        check_device(overrides["device"], local_ranks(overrides["num_gpus"]))
        device = claim_device(overrides["device"])

        model = Model.open(open_checkpoint(overrides["model_path"]), overrides)
        world = init_world(device)
        model.check_ranks_agree(world)
        check_backend(model.settings, model.family, device)
        model.fetch()
        world.all_gather_object(None)  # a slow download is waited for here, where waiting has no limit

        generator = cls()
        generator._engine = Engine(model, init_mesh(device, model.settings))
        return generator

    def generate_video(self, prompt: str | None = None, **settings: object) -> str:
        """Make one video, unless it is there already, and return its path."""
        overrides = read_keywords({"prompt": prompt, **settings})
        _refuse_batches(overrides)
        engine = self._engine
        job = engine.mesh.replica.run_on_rank0(lambda: engine.model.job(overrides))
        video, record = engine.run(job, _log_notices)
        if record is None:
            notice(f"{video} is already made with these settings. Pass overwrite=True to make it again.")
        return str(video)


def _log_notices(event: Event) -> None:
    if isinstance(event, Notice):
        log.warning(event.text)


def _refuse_batches(overrides: Overrides) -> None:
    for name in (*Batch.model_fields, "dp_size"):
        if overrides.get(name, 1) != 1:
            raise InputError(
                f"{name} is for batches, which the command makes. In Python, call generate_video in a loop."
            )
