"""A fragmented mp4, which plays while it is being written."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import av
from torch import Tensor

from fastvideo_cli.outputs.target import workspace
from fastvideo_cli.outputs.video import INDEX_FIRST, add_h264_stream, encode
from fastvideo_cli.settings.schema import Settings

# Each frame is written out as a fragment once the next one comes. An index of them all would grow with the video.
FRAGMENTS = {"movflags": "frag_every_frame+empty_moov+default_base_moof+skip_trailer", "flush_packets": "1"}
NO_LOOKAHEAD = "zerolatency"  # by default, x264 holds 40 frames back


def fragments_path(video: Path) -> Path:
    """Where a causal video grows until it is finished."""
    return workspace(video) / "fragments.mp4"


class FragmentWriter:
    """Encodes some frames while the next are made, and never falls further behind."""

    def __init__(self, url: str, settings: Settings) -> None:
        """`url` is FFmpeg's: a path, or `pipe:` and a file descriptor."""
        self._container = av.open(url, "w", format="mp4", options=FRAGMENTS)
        size = settings.height, settings.width
        self._stream = add_h264_stream(self._container, *size, settings.fps, settings.crf, tune=NO_LOOKAHEAD)
        self._container.start_encoding()
        self._thread = ThreadPoolExecutor(1, "fragments")
        self._pending: Future[None] | None = None

    def write(self, frames: Tensor) -> None:
        """`[T, H, W, 3]` uint8 on the CPU. An error in writing them is raised by the next call."""
        self._wait()
        self._pending = self._thread.submit(encode, self._stream, frames)

    def finish(self) -> None:
        self._wait()
        self._container.mux(self._stream.encode())  # flushes the encoder
        self._container.close()

    def close(self) -> None:
        """Finished or not. What was written still plays."""
        self._thread.shutdown()
        with suppress(av.FFmpegError):  # there is an earlier error to report
            self._container.close()

    def _wait(self) -> None:
        if self._pending:
            self._pending.result()


def defragment(fragments: Path, path: Path) -> None:
    """Copy the same encoded frames into an ordinary mp4, whose length and index editors can read."""
    with av.open(str(fragments)) as source, av.open(str(path), "w", format="mp4", options=INDEX_FIRST) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:  # the last one is empty, to flush a decoder
                packet.stream = stream
                target.mux(packet)
