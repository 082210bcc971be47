"""The mp4."""

from pathlib import Path

import av
import pytest
import torch

from fastvideo_cli.outputs.video import write_mp4


def test_colours_are_bt709_and_the_index_comes_first():
    red, green, blue = 30, 200, 60
    write_mp4(Path("v.mp4"), torch.tensor([red, green, blue], dtype=torch.uint8).expand(3, 32, 32, 3), 12, 18)
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    expected = [
        16 + luma * 219 / 255,
        128 + (blue - luma) / 1.8556 * 224 / 255,
        128 + (red - luma) / 1.5748 * 224 / 255,
    ]
    with av.open("v.mp4") as container:
        stream = container.streams.video[0]
        codec, frame = stream.codec_context, next(container.decode(stream))
        assert [bytes(plane)[0] for plane in frame.planes] == pytest.approx(expected, abs=1.5)
        assert (codec.name, codec.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 12)
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
    data = Path("v.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
