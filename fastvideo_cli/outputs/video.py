"""Frames to an H.264 mp4 that browsers play with the right colours, and back."""

from collections.abc import Generator
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace
from torch import Tensor

BT709 = 1  # its number among primaries, transfer curves and matrices alike
INDEX_FIRST = {"movflags": "+faststart"}  # so that a browser can play the file while it downloads


def write_mp4(path: Path, frames: Tensor, fps: int, crf: int) -> None:
    """`frames` is `[T, H, W, 3]` uint8 on the CPU."""
    with av.open(str(path), "w", format="mp4", options=INDEX_FIRST) as container:
        stream = add_h264_stream(container, frames.shape[1], frames.shape[2], fps, crf)
        encode(stream, frames)
        container.mux(stream.encode())  # flushes the encoder


def add_h264_stream(
    container: OutputContainer, height: int, width: int, fps: int, crf: int, **x264_options: str
) -> av.VideoStream:
    # x264's output depends on its thread count, so that is fixed.
    stream = container.add_stream("libx264", rate=fps, options={"crf": str(crf), "threads": "4", **x264_options})
    stream.height, stream.width = height, width
    stream.pix_fmt = "yuv420p"
    # Untagged video is taken as BT.709 by HD players, while the converter's default is BT.601.
    codec = stream.codec_context
    codec.colorspace = codec.color_primaries = codec.color_trc = BT709
    codec.color_range = ColorRange.MPEG
    return stream


def encode(stream: av.VideoStream, frames: Tensor) -> None:
    container = stream.container
    assert isinstance(container, OutputContainer)
    for pixels in frames:
        frame = av.VideoFrame.from_ndarray(pixels.contiguous().numpy(), format="rgb24")
        frame = frame.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)
        container.mux(stream.encode(frame))


def read_frames(path: Path) -> Generator[np.ndarray, None, None]:
    """Each is `[H, W, 3]` uint8."""
    with av.open(str(path)) as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24")
