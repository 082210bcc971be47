"""A video file as a `Clip`: the frames that a player would show, and its sound."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import Colorspace, Interpolation
from PIL import Image

from fastvideo_cli.inputs import images
from fastvideo_cli.inputs.clips import Survey
from fastvideo_cli.messages import InputError, times
from fastvideo_cli.weights.fingerprints import digest, fingerprint_files

MAX_SIDE = 8192
# Of one read. A few bytes can stand for a huge frame, and a server's clients send their videos as bytes.
MAX_DECODED_PIXELS = 1 << 38
MAX_DECODED_PIXELS_FROM_BYTES = 1 << 33
LEAST_PIXELS_PER_FRAME = 1 << 18  # that a frame counts for
OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif",  # none of them is a playlist
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_SIDE**2),
}
# Formats round their timestamps, GIF to a hundredth of a second. A frame that is this late still counts as on time.
SLACK_SECONDS = 0.006
SOUND_LEAD_SECONDS = 1  # decoded before the wanted sound, since a codec needs the frames before it
HDR_TRANSFERS = (16, 18)  # PQ and HLG
UNSPECIFIED_COLOURSPACE = 2
HD_HEIGHT = 720


@dataclass(frozen=True)
class VideoFile:
    source: str
    start: float  # in seconds
    data: bytes | None = field(default=None, repr=False)  # if it is in memory

    def frames(self, fps: int, first: int, count: int) -> Iterator[Image.Image]:
        with self._open() as (container, stream):
            for frame in islice(self._at_rate(container, stream, fps, first), count):
                yield _as_shown(frame, stream)

    def survey(self, fps: int, count: int) -> Survey:
        with self._open() as (container, stream):
            frames = sum(1 for _ in islice(self._at_rate(container, stream, fps, first=0), count))
            own_rate = stream.average_rate or stream.guessed_rate
            return Survey(
                frames,
                own_rate=float(own_rate) if own_rate else None,
                has_sound=_sound_stream(container) is not None,
                is_hdr=stream.codec_context.color_trc in HDR_TRANSFERS,
            )

    def sound(self, start: float, seconds: float, rate: int) -> np.ndarray:
        samples = np.zeros((2, round(seconds * rate)), np.float32)
        with self._open() as (container, picture):
            if stream := _sound_stream(container):
                _read_sound(container, stream, _origin(picture) + self.start + start, rate, into=samples)
        return samples

    def fingerprint(self, fps: int, count: int) -> str:
        if self.data is None:
            return fingerprint_files([Path(self.source)])
        return digest(self.data)

    def open_bytes(self) -> IO[bytes]:
        if self.data is not None:
            return io.BytesIO(self.data)
        if "://" in self.source:
            raise InputError(f"{self.source}: a video must be a file on this machine. Download it first.")
        if not Path(self.source).is_file():
            raise InputError(f"Cannot read the video {self.source}: there is no such file.")
        return Path(self.source).open("rb")

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        """FFmpeg gets an open file, so that no name means anything to it."""
        try:
            with self.open_bytes() as file, self._demux(file) as container:
                yield container, self._picture_stream(container)
        except (av.FFmpegError, OSError) as error:
            raise InputError(f"Cannot read the video {self.source}: {error.strerror}.") from None

    def _demux(self, file: IO[bytes]) -> InputContainer:
        try:
            return av.open(file, "r", options=OPTIONS, metadata_errors="ignore")
        except (av.FFmpegError, OSError):
            raise InputError(f"{self.source} is not an mp4, mov, webm, mkv, avi or GIF video, or is damaged.") from None

    def _picture_stream(self, container: InputContainer) -> av.VideoStream:
        streams = (stream for stream in container.streams.video if Disposition.attached_pic not in stream.disposition)
        stream = next(streams, None)
        if stream is None or stream.codec_context is None:
            raise InputError(f"{self.source} has no picture that FFmpeg can decode.")
        width, height = _shown_size(stream.width, stream.height, stream)
        if not 0 < max(width, height) <= MAX_SIDE:
            size = times(width, height) if width else "of no readable size"
            raise InputError(f"{self.source} is {size}, and the limit is {MAX_SIDE} pixels a side.")
        stream.thread_type = "AUTO"
        return stream

    def _at_rate(
        self, container: InputContainer, stream: av.VideoStream, fps: int, first: int
    ) -> Iterator[av.VideoFrame]:
        """The frame that is on the screen at each tick. So frames repeat or drop out, whatever their own timing."""
        begin = _origin(stream) + self.start + first / fps
        if begin > _origin(stream) and container.format.name != "gif":  # whose frames all build on the first
            container.seek(int(begin * av.time_base))
        tick = 0
        for frame, end in _with_ends(self._decoded(container, stream)):
            while begin + tick / fps + min(SLACK_SECONDS, 0.5 / fps) < end:
                yield frame
                tick += 1

    def _decoded(self, container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
        limit = MAX_DECODED_PIXELS if self.data is None else MAX_DECODED_PIXELS_FROM_BYTES
        pixels = 0
        for frame in container.decode(stream):
            pixels += max(frame.width * frame.height, LEAST_PIXELS_PER_FRAME)
            if pixels > limit:
                raise InputError(f"Reading {self.source} takes more than the limit of {limit:,} decoded pixels.")
            yield frame


def _origin(stream: av.VideoStream) -> float:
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


def _shown_size(width: int, height: int, stream: av.VideoStream) -> tuple[int, int]:
    """Pixels need not be square."""
    return round(width * (stream.sample_aspect_ratio or 1)), height


def _as_shown(frame: av.VideoFrame, stream: av.VideoStream) -> Image.Image:
    has_alpha = any(component.is_alpha for component in frame.format.components)
    # Players take untagged HD video as BT.709, and the converter would take it as BT.601.
    is_untagged_hd = frame.colorspace == UNSPECIFIED_COLOURSPACE and frame.height >= HD_HEIGHT
    width, height = _shown_size(frame.width, frame.height, stream)
    converted = frame.reformat(
        max(1, width),
        height,
        format="rgba" if has_alpha else "rgb24",
        src_colorspace=Colorspace.ITU709 if is_untagged_hd else None,
        interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT,
    )
    return images.to_rgb(Image.fromarray(converted.to_ndarray())).rotate(frame.rotation, expand=True)


def _sound_stream(container: InputContainer) -> av.AudioStream | None:
    """A phone may add tracks that only its maker can decode."""
    return next((stream for stream in container.streams.audio if stream.codec_context is not None), None)


def _read_sound(container: InputContainer, stream: av.AudioStream, begin: float, rate: int, into: np.ndarray) -> None:
    if begin > SOUND_LEAD_SECONDS:
        container.seek(int((begin - SOUND_LEAD_SECONDS) * av.time_base))
    resampler = av.AudioResampler("fltp", "stereo", rate)
    position: int | None = None  # in `into`, of the next samples
    for frame in container.decode(stream):
        if position is None:
            position = round(((frame.time or 0) - begin) * rate)
        for resampled in resampler.resample(frame):
            wanted = resampled.to_ndarray()[:, max(0, -position) : max(0, into.shape[1] - position)]
            into[:, max(0, position) :][:, : wanted.shape[1]] = wanted
            position += resampled.samples
        if position >= into.shape[1]:
            return
