"""A video that grows in its workspace, and lands under its name with its record."""

from pathlib import Path

from torch import Tensor

from fastvideo_cli.messages import warn
from fastvideo_cli.outputs.files import atomic, land, writing
from fastvideo_cli.outputs.formats import format_of
from fastvideo_cli.outputs.fragments import FragmentWriter, defragment, fragments_path, is_fragmented
from fastvideo_cli.outputs.record import Record, record_path, to_json
from fastvideo_cli.outputs.sound import Sound
from fastvideo_cli.outputs.target import workspace
from fastvideo_cli.outputs.video import VideoWriter
from fastvideo_cli.settings.schema import Settings


class GrowingFile:
    def __init__(self, video: Path, settings: Settings) -> None:
        self.video = video
        self._partial = workspace(video) / "video.part"
        self._is_empty = True
        self._writer: FragmentWriter | VideoWriter
        if is_fragmented(settings):
            path = fragments_path(video)
            with writing(video):
                path.unlink(missing_ok=True)  # an earlier attempt's, which somebody may still be reading
                path.touch()
            self._writer = FragmentWriter(str(path), settings)
        else:
            self._writer = VideoWriter(str(self._partial), format_of(settings), settings.fps, settings.crf)

    def write(self, frames: Tensor, sound: Sound | None) -> None:
        with writing(self.video):
            if self._is_empty and not self._partial.parent.exists():
                warn(f"Cannot write {self.video}: its folder was deleted. It is made again, and the run goes on.")
                self._partial.parent.mkdir(parents=True)
            self._is_empty = False
            self._writer.write(frames, sound)

    def finish(self) -> None:
        with writing(self.video):
            self._writer.finish()
            if isinstance(self._writer, FragmentWriter):
                defragment(fragments_path(self.video), self._partial)

    def land(self, record: Record) -> None:
        """The record comes first, so that no video stands without one."""
        with writing(self.video):
            record["video_bytes"] = self._partial.stat().st_size
            with atomic(record_path(self.video), workspace(self.video)) as partial_record:
                partial_record.write_text(to_json(record) + "\n", encoding="utf-8")
            land(self._partial, self.video)

    def close(self) -> None:
        """Finished or not."""
        self._writer.close()
        self._partial.unlink(missing_ok=True)
