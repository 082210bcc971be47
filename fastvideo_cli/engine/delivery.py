"""Where a video's frames go once they are decoded: to its files, to a stream, or back to the caller."""

from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastvideo_cli.engine.progress import Progress
from fastvideo_cli.engine.record import Stages
from fastvideo_cli.jobs.job import Job
from fastvideo_cli.outputs.files import atomic, land
from fastvideo_cli.outputs.formats import format_of
from fastvideo_cli.outputs.fragments import FragmentWriter, defragment, fragments_path, is_fragmented
from fastvideo_cli.outputs.frames import FrameSaver
from fastvideo_cli.outputs.record import Record, record_path, to_json
from fastvideo_cli.outputs.sound import Sound
from fastvideo_cli.outputs.target import workspace
from fastvideo_cli.outputs.video import VideoWriter
from fastvideo_cli.settings.schema import Settings


class GrowingFile:
    """A video that grows in its workspace, and lands under its name with its record."""

    def __init__(self, video: Path, settings: Settings, held: ExitStack) -> None:
        self.video = video
        self._partial = workspace(video) / "video.part"
        self.writer: FragmentWriter | VideoWriter
        if is_fragmented(settings):
            path = fragments_path(video)
            path.unlink(missing_ok=True)  # an earlier attempt's, which somebody may still be reading
            path.touch()
            self.writer = FragmentWriter(str(path), settings)
        else:
            self.writer = VideoWriter(str(self._partial), format_of(settings), settings.fps, settings.crf)
        held.callback(self._partial.unlink, missing_ok=True)
        held.enter_context(closing(self.writer))

    def finish(self) -> None:
        self.writer.finish()
        if isinstance(self.writer, FragmentWriter):
            defragment(fragments_path(self.video), self._partial)

    def land(self, record: Record) -> None:
        """The record comes first, so that no video stands without one."""
        record["video_bytes"] = self._partial.stat().st_size
        with atomic(record_path(self.video), workspace(self.video)) as partial_record:
            partial_record.write_text(to_json(record) + "\n", encoding="utf-8")
        land(self._partial, self.video)


class Delivery:
    """Every rank of the replica makes the same calls. Only the first has frames and sound."""

    def __init__(self, job: Job, video: Path | None, progress: Progress, held: ExitStack) -> None:
        self.job = job
        self.progress = progress
        self.mesh = progress.mesh
        self._stages = Stages(self.mesh.device)
        self._frames: list[Tensor] = []
        self._sounds: list[Sound] = []
        self._file: GrowingFile | None = None
        self._pngs: FrameSaver | None = None
        self.mesh.replica.run_on_rank0(lambda: self._open(video, held))

    def add(self, frames: Tensor | None, sound: Sound | None = None) -> None:
        """`[T, H, W, 3]` bytes: the whole video, or its next part. All parts have sound or none."""
        self.mesh.replica.run_on_rank0(lambda: self._keep(frames, sound))
        if self.job.wanted.stream:
            self.progress.frames(frames, sound, self.job.wanted.on_every_rank)
        self.progress.stop_if_cancelled()

    def wanted_frames(self) -> np.ndarray | None:
        if not self._frames:
            return None
        return (self._frames[0] if len(self._frames) == 1 else torch.cat(self._frames)).contiguous().numpy()

    def wanted_sound(self) -> Sound | None:
        if not self._sounds:
            return None
        return Sound(np.concatenate([sound.samples for sound in self._sounds], axis=1), self._sounds[0].rate)

    def finish(self, record: Record) -> Record:
        """The record then says what writing took."""
        return self.mesh.replica.run_on_rank0(lambda: self._finish(record))

    def _open(self, video: Path | None, held: ExitStack) -> None:
        settings = self.job.settings
        if video:
            self._file = GrowingFile(video, settings, held)
        if settings.save_frames:
            self._pngs = FrameSaver(Path(settings.save_frames), self.job.key)

    def _keep(self, frames: Tensor | None, sound: Sound | None) -> None:
        assert frames is not None
        if self.job.wanted.frames:
            self._frames.append(frames)
            self._sounds += [sound] if sound else []
        with self._stages("write"):
            if self._file:
                self._file.writer.write(frames, sound)
            if self._pngs:
                self._pngs.write(frames)

    def _finish(self, record: Record) -> Record:
        if self._pngs:
            self._pngs.finish()
        if self._file:
            with self._stages("write"):
                self._file.finish()
            record["stages"] |= self._stages.measured
            self._file.land(record)
        return record
