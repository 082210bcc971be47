"""A model as it is known before loading: its files, its family, and the settings that loading fixes."""

from dataclasses import dataclass
from functools import cached_property

from fastvideo_cli.jobs.job import Job, prepare
from fastvideo_cli.jobs.memory import most_replicas
from fastvideo_cli.jobs.resolve import resolve, resolve_layout
from fastvideo_cli.messages import InputError, flag, notice
from fastvideo_cli.models import detect
from fastvideo_cli.models.checkpoint import Checkpoint
from fastvideo_cli.models.family import EXPERTS, Family
from fastvideo_cli.outputs.record import versions
from fastvideo_cli.outputs.target import EXTRAS
from fastvideo_cli.parallel.layout import Layout
from fastvideo_cli.parallel.mesh import Group
from fastvideo_cli.settings.overrides import LAYOUT, Overrides, merge
from fastvideo_cli.settings.schema import LOAD, Settings, having
from fastvideo_cli.weights.build import WeightSpec
from fastvideo_cli.weights.files import check_components, download
from fastvideo_cli.weights.fingerprints import fingerprint_files, fingerprint_model
from fastvideo_cli.weights.quantized import check_products
from fastvideo_cli.weights.spec import FILE_SETTINGS, Files, locate, read_weight_spec, sources


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    family: Family
    overrides: Overrides  # with the machine and the layout settled
    files: Files  # LoRAs and single-file transformers, on this machine
    dry: bool = False  # nothing large is fetched, and what cannot be is left unchecked

    @classmethod
    def open(cls, checkpoint: Checkpoint, overrides: Overrides, videos: int = 1, dry: bool = False) -> "Model":
        family = detect(checkpoint.configs, checkpoint.source)
        settings = resolve(resolve_layout(overrides, family), family)
        check_products(settings.linear_precision, settings.device)
        found = {name: [locate(source, name, not dry) for source in sources(settings, name)] for name in FILE_SETTINGS}
        files = {name: [path for path in paths if path] for name, paths in found.items() if paths and all(paths)}
        free = settings.num_gpus > 1 and overrides.keys() & LAYOUT == {"num_gpus"}
        if free and videos > 1 and not settings.shard_weights:
            overrides = overrides | {"dp_size": most_replicas(family, settings, files, videos)}
        model = cls(checkpoint, family, resolve_layout(overrides, family), files, dry)
        if free:
            notice(f"Using the layout {' '.join(Layout(*(model.overrides[name] for name in Layout._fields)).flags())}.")
        if checkpoint.folder and not checkpoint.revision:
            check_components(checkpoint, model.replaced)
        return model

    @cached_property
    def settings(self) -> Settings:
        return resolve(self.overrides, self.family)

    @property
    def replaced(self) -> list[str]:
        return [name for name in EXPERTS if self.overrides.get(name.replace("transformer", "transformer_path"))]

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        own = {"model": fingerprint_model(self.checkpoint)} if self.checkpoint.folder else {}
        return own | {name.replace("_path", ""): fingerprint_files(paths) for name, paths in self.files.items()}

    def fetch(self) -> None:
        if self.checkpoint.revision:
            download(self.checkpoint, self.replaced)
            check_components(self.checkpoint, self.replaced)

    def weight_specs(self) -> dict[str, WeightSpec]:
        experts = [name for name in EXPERTS if name in self.family.configs]
        return {name: read_weight_spec(name, self.checkpoint, self.settings, self.files) for name in experts}

    def job(self, layer: Overrides) -> Job:
        """One video: `layer` over the settings that the model was opened with."""
        fixed = {name: self.overrides[name] for name in having(LOAD) & self.overrides.keys()}
        asked = {
            name: value for name, value in layer.items() if name in having(LOAD) and (name, value) != ("device", "auto")
        }
        if changed := sorted(name for name, value in asked.items() if value != getattr(self.settings, name)):
            raise InputError(f"Changing {', '.join(changed)} needs another load, so it cannot differ between videos.")
        return prepare(
            merge(self.overrides, {name: layer[name] for name in layer.keys() - having(LOAD)}) | fixed,
            self.family,
            self.fingerprints,
            self.dry,
        )

    def check_ranks_agree(self, world: Group) -> None:
        """Paths may differ between nodes: only the first rank reads inputs and writes, and weights are compared."""
        own = {
            flag(name): value
            for name, value in self.overrides.items()
            if "_path" not in name and name not in (*EXTRAS, "prompt_txt", "jobs")
        }
        own |= {f"the fingerprint of the {name}": value for name, value in self.fingerprints.items()}
        first, *others = world.all_gather_object(
            own | {f"the version of {name}": value for name, value in versions().items()}
        )
        for rank, other in enumerate(others, 1):
            if names := sorted(name for name in first | other if first.get(name) != other.get(name)):
                details = "; ".join(f"{name} is {first.get(name)} and {other.get(name)}" for name in names)
                raise InputError(f"Ranks 0 and {rank} differ: {details}. Give every node the same command and install.")
