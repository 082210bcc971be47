"""Resume by replay: each finished step's predictions go to disk, and a restarted pipeline gets them back
without computing. The scheduler's state and the noise follow from that, bit for bit."""

import json
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.attention.strategy import Windows
from fastvideo_cli.denoise.hooks import Call, Proceed
from fastvideo_cli.messages import RunError, warn
from fastvideo_cli.settings.schema import Settings

JOURNAL_VERSION = "1"


@dataclass(frozen=True)
class Entry:
    predictions: list[Tensor]  # one per call of the transformer
    windows: dict[int, Windows]  # by layer, if `--window auto` chose in this step


def _checksum(predictions: list[Tensor], about: str) -> str:
    total = zlib.crc32(about.encode())
    for x in predictions:
        total = zlib.crc32(x.view(torch.uint8).numpy().data, zlib.crc32(f"{x.dtype}{list(x.shape)}".encode(), total))
    return str(total)


@dataclass(frozen=True)
class Journal:
    """A file per step, named by the video's key, so that other settings or weights never match."""

    folder: Path
    key: str

    def file(self, step: int) -> Path:
        return self.folder / f"{self.key}-{step}.safetensors"

    def write(self, step: int, entry: Entry) -> None:
        predictions, windows = [x.cpu() for x in entry.predictions], json.dumps(entry.windows)
        checksum = _checksum(predictions, f"{self.key} {step} {windows}")
        metadata = {"format_version": JOURNAL_VERSION, "windows": windows, "checksum": checksum}
        save_file({str(call): x for call, x in enumerate(predictions)}, self.file(step), metadata)

    def read(self, step: int) -> Entry | None:
        """None for a step that is missing or torn."""
        try:
            file = safe_open(self.file(step), "pt")
            metadata = file.metadata() or {}
            predictions = [file.get_tensor(str(call)).clone() for call in range(len(file.keys()))]
            about = f"{self.key} {step} {metadata['windows']}"
            if metadata["format_version"] != JOURNAL_VERSION or metadata["checksum"] != _checksum(predictions, about):
                return None
        except (OSError, SafetensorError, KeyError, RuntimeError):
            return None
        windows = json.loads(metadata["windows"])
        return Entry(predictions, {int(layer): tuple(map(tuple, row)) for layer, row in windows.items()})


class BackgroundWriter:
    """Writes one step while the next computes, and never falls further behind."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.thread = ThreadPoolExecutor(1, "journal")
        self.pending: Future[None] | None = None
        self.failed = False

    def write(self, step: int, entry: Entry) -> None:
        self._wait()
        if self.failed:
            return
        # In the thread, this copy would queue behind the next step's kernels.
        predictions = [x.to("cpu", copy=True) for x in entry.predictions]
        self.pending = self.thread.submit(self._write, step, Entry(predictions, entry.windows))

    def close(self) -> None:
        self.thread.shutdown()
        self._wait()

    def _wait(self) -> None:
        if self.pending:
            self.pending.result()

    def _write(self, step: int, entry: Entry) -> None:
        try:
            self.journal.write(step, entry)
        except (OSError, SafetensorError) as error:
            self.failed = True
            warn(f"The journal cannot be written ({error}). The run goes on, and would resume from step {step + 1}.")


class Replay:
    """Wraps the transformer's call. Only the first rank touches the journal."""

    def __init__(self, path: AttentionPath) -> None:
        self.path = path
        path.clock.on_step.append(self._end_step)
        self.begin_video(None, None)

    def begin_video(self, journal: Journal | None, settings: Settings | None) -> None:
        self.journal, self.settings = journal, settings
        self.replaying, self.replayed = journal is not None, 0
        self.predictions: list[Tensor] = []
        self.writer = BackgroundWriter(journal) if journal and self.path.mesh.replica.rank == 0 else None

    def end_video(self) -> None:
        """Wait until every finished step is on disk."""
        if self.writer:
            self.writer.close()

    def __call__(self, proceed: Proceed, call: Call) -> tuple[Any]:
        clock = self.path.clock
        if self.replaying and clock.branch == 0:
            self._fetch_step()
        if self.replaying:
            return (self.predictions[clock.branch],)
        prediction = proceed(call)[0].contiguous()
        # Every rank holds the same prediction, so all stop together.
        if not prediction.is_meta and not prediction.isfinite().all():
            raise RunError(
                f"Step {clock.step + 1} of {clock.steps} gave NaN or infinite values. {self._likely_cause()}"
            )
        self.predictions.append(prediction)
        return (prediction,)

    def _fetch_step(self) -> None:
        journal, step, mesh = self.journal, self.path.clock.step, self.path.mesh
        assert journal
        entry = mesh.replica.run_on_rank0(lambda: journal.read(step))
        self.replaying = entry is not None
        if entry:
            self.replayed += 1
            self.predictions = [x.to(mesh.device) for x in entry.predictions]
            self.path.schedule.chosen.update({(step, layer): row for layer, row in entry.windows.items()})
        if self.replayed and (not entry or step + 1 == self.path.clock.steps) and mesh.replica.rank == 0:
            settings = self.path.settings
            inexact = not entry and (settings.cache_threshold or settings.kv_exchange != "fresh")
            caveat = " The step cache and old keys start empty, so the result will differ slightly." * bool(inexact)
            warn(f"Resuming after step {self.replayed} of {self.path.clock.steps}.{caveat}")

    def _end_step(self) -> None:
        step, predictions, self.predictions = self.path.clock.step - 1, self.predictions, []
        if self.writer is None or self.replaying:
            return
        windows = {layer: row for (chosen_at, layer), row in self.path.schedule.chosen.items() if chosen_at == step}
        self.writer.write(step, Entry(predictions, windows))

    def _likely_cause(self) -> str:
        settings = self.settings
        if settings and settings.dtype == "fp16":
            return "fp16 overflows easily; try --dtype bf16."
        if settings and settings.attention_precision != "exact":
            return "8-bit attention is the likely cause; try --attention-precision exact."
        if settings and settings.linear_precision != "exact":
            return "8-bit matrix products are the likely cause; try --linear-precision exact."
        if settings and (settings.lora_path or settings.lora_path_2):
            return "A LoRA may be damaged or too strong; try a lower --lora-scale."
        return "The weights may be damaged, or --guidance-scale too high. `fastvideo doctor` checks the kernels."
