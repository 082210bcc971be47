"""The picture of a video file: which frame is on the screen when, and how it looks there."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Colorspace, Interpolation
from PIL import Image, ImageOps

from fastvideo_cli.inputs import images
from fastvideo_cli.inputs.packets import decode, packets
from fastvideo_cli.messages import InputError

LEAST_PIXELS_PER_FRAME = 1 << 18  # that a frame counts for
# Formats round their timestamps, GIF to a hundredth of a second. A frame that is this late still counts as on time.
SLACK_SECONDS = 0.006
# A seek may land on a key frame that is shown after the wanted one. It is then tried from this much earlier.
SEEK_LEADS_SECONDS = (0, 2, 30, math.inf)
NOT_SEEKABLE = ("gif", "avi")  # a GIF's frames all build on the first, and an avi's are timed by their order
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own leave WebM's alpha out
UNSPECIFIED_COLOURSPACE = 2
HD_HEIGHT = 720


@dataclass
class Picture:
    container: InputContainer
    stream: av.VideoStream
    source: str
    max_pixels: int  # that it decodes
    is_damaged: bool = False  # in what has been read

    def at_rate(self, fps: int, start: float) -> Iterator[av.VideoFrame]:
        """The frame that is on the screen at each tick. So frames repeat or drop out, whatever their own timing."""
        begin = origin(self.stream) + start
        can_seek = start > 0 and self.container.format.name not in NOT_SEEKABLE
        tick = 0
        for frame, end in _with_ends(self._decoded_from(begin) if can_seek else self.decoded()):
            while begin + tick / fps + min(SLACK_SECONDS, 0.5 / fps) < end:
                yield frame
                tick += 1

    def decoded(self) -> Iterator[av.VideoFrame]:
        decoder = self._decoder()
        is_avi = self.container.format.name == "avi"
        stored_times: deque[int | None] = deque()
        pixels = 0
        for packet in packets(self.container, self.stream):
            frames = decode(packet, decoder)
            self.is_damaged |= frames is None
            if is_avi and frames is not None and packet.size:
                stored_times.append(packet.dts)
            for frame in frames or ():
                pixels += max(frame.width * frame.height, LEAST_PIXELS_PER_FRAME)
                if pixels > self.max_pixels:
                    raise InputError(
                        f"Reading {self.source} takes more than the limit of {self.max_pixels:,} decoded pixels."
                    )
                if stored_times:  # an avi has no times of showing: its nth frame is shown at its nth packet's
                    frame.pts = stored_times.popleft()
                frame.time_base = self.stream.time_base
                yield frame

    def _decoded_from(self, begin: float) -> Iterator[av.VideoFrame]:
        for lead in SEEK_LEADS_SECONDS:
            target = max(origin(self.stream), begin - lead)
            self.container.seek(int(target * av.time_base))
            frames = self.decoded()
            first = next(frames, None)
            if first and (target == origin(self.stream) or (first.time or 0) <= begin + SLACK_SECONDS):
                return chain([first], frames)
        return iter(())

    def _decoder(self) -> av.CodecContext:
        has_alpha = "1" in (self.stream.metadata.get("alpha_mode"), self.stream.metadata.get("ALPHA_MODE"))
        name = ALPHA_DECODERS.get(self.stream.codec_context.name)
        if not (has_alpha and name):
            return self.stream.codec_context
        decoder = av.CodecContext.create(name, "r")
        decoder.options = {"max_pixels": str(self.stream.width * self.stream.height * 4)}
        return decoder


def origin(stream: av.VideoStream) -> float:
    """The time of the first frame, which need not be 0."""
    return float((stream.start_time or 0) * (stream.time_base or 0))


def _with_ends(frames: Iterator[av.VideoFrame]) -> Iterator[tuple[av.VideoFrame, float]]:
    """Each with the time at which it leaves the screen."""
    shown = None
    for frame in frames:
        if frame.time is None:
            continue
        if shown is not None:
            yield shown, frame.time
        shown = frame
    if shown is not None:
        yield shown, shown.time + max(float(shown.duration * (shown.time_base or 0)), 2 * SLACK_SECONDS)


def shown_size(width: int, height: int, stream: av.VideoStream) -> tuple[int, int]:
    """Pixels need not be square."""
    return round(width * (stream.sample_aspect_ratio or 1)), height


def as_shown(frame: av.VideoFrame, stream: av.VideoStream) -> Image.Image:
    has_alpha = any(component.is_alpha for component in frame.format.components)
    # Players take untagged HD video as BT.709, and the converter would take it as BT.601.
    is_untagged_hd = frame.colorspace == UNSPECIFIED_COLOURSPACE and frame.height >= HD_HEIGHT
    width, height = shown_size(frame.width, frame.height, stream)
    converted = frame.reformat(
        max(1, width),
        height,
        format="rgba" if has_alpha else "rgb24",
        src_colorspace=Colorspace.ITU709 if is_untagged_hd else None,
        interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT,
    )
    return _turned(images.to_rgb(Image.fromarray(converted.to_ndarray())), frame)


def _turned(image: Image.Image, frame: av.VideoFrame) -> Image.Image:
    """By the frame's display matrix, which shows (x, y) at (ax + cy, bx + dy). It may mirror, too."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    if abs(b) > abs(a):
        image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
    image = ImageOps.mirror(image) if a < 0 else image
    return ImageOps.flip(image) if d < 0 else image
