"""Where a video's frames go once they are decoded: to its file, to a stream, or back to the caller."""

from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastvideo_cli.engine.progress import Progress
from fastvideo_cli.engine.record import Stages
from fastvideo_cli.jobs.job import Job
from fastvideo_cli.outputs.files import atomic
from fastvideo_cli.outputs.fragments import FragmentWriter, defragment, fragments_path
from fastvideo_cli.outputs.record import Record, record_path, to_json
from fastvideo_cli.outputs.target import workspace
from fastvideo_cli.outputs.video import write_mp4


class Delivery:
    """Every rank of the replica makes the same calls. Only the first has frames."""

    def __init__(self, job: Job, video: Path | None, progress: Progress, held: ExitStack) -> None:
        self.job = job
        self.video = video
        self.progress = progress
        self.mesh = progress.mesh
        self._parts: list[Tensor] = []
        self._fragments: FragmentWriter | None = None
        if video and job.settings.chunk_frames:
            self.mesh.replica.run_on_rank0(lambda: self._open_fragments(video, held))

    def add(self, frames: Tensor | None) -> None:
        """`[T, H, W, 3]` bytes: the whole video, or its next chunk."""
        self.mesh.replica.run_on_rank0(lambda: self._keep(frames))
        if self.job.wanted.stream:
            self.progress.frames(frames, self.job.wanted.on_every_rank)
        self.progress.stop_if_cancelled()

    def wanted_frames(self) -> np.ndarray | None:
        return self._all_frames().contiguous().numpy() if self.job.wanted.frames and self._parts else None

    def write(self, record: Record) -> Record:
        """The file, if one is wanted. The record then says what writing it took."""
        if video := self.video:
            return self.mesh.replica.run_on_rank0(lambda: self._write(video, record))
        return record

    def _open_fragments(self, video: Path, held: ExitStack) -> None:
        path = fragments_path(video)
        path.unlink(missing_ok=True)  # an earlier attempt's, which somebody may still be reading
        self._fragments = held.enter_context(closing(FragmentWriter(str(path), self.job.settings)))

    def _keep(self, frames: Tensor | None) -> None:
        assert frames is not None
        if self._fragments:
            self._fragments.write(frames)
        if self.job.wanted.frames or (self.video and not self._fragments):
            self._parts.append(frames)

    def _all_frames(self) -> Tensor:
        return self._parts[0] if len(self._parts) == 1 else torch.cat(self._parts)

    def _write(self, video: Path, record: Record) -> Record:
        settings = self.job.settings
        stages = Stages(self.mesh.device)
        scratch = workspace(video)
        # The record lands first, so that no video stands without one.
        with atomic(video, scratch) as partial_video, atomic(record_path(video), scratch) as partial_record:
            with stages("write"):
                if self._fragments:
                    self._fragments.finish()
                    defragment(fragments_path(video), partial_video)
                else:
                    write_mp4(partial_video, self._all_frames(), settings.fps, settings.crf)
            record["stages"] |= stages.measured
            record["video_bytes"] = partial_video.stat().st_size
            partial_record.write_text(to_json(record) + "\n", encoding="utf-8")
        return record
