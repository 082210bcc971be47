"""A user's picture as the RGB frame that they see in a viewer."""

import io
import warnings
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib import request

import numpy as np
from PIL import Image, ImageCms, ImageOps

from fastvideo_cli.messages import InputError, times
from fastvideo_cli.settings.documents import read_up_to

MAX_IMAGE_BYTES = 256 << 20
MAX_IMAGE_PIXELS = 1 << 27


class HttpsOnly(request.HTTPRedirectHandler):
    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        if not newurl.startswith("https://"):
            raise OSError("it redirects away from https")
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def is_url(source: str) -> bool:
    return source.lower().startswith("https://")


def fetch(source: str) -> bytes:
    web = is_url(source)
    if not web and "://" in source:
        raise InputError(f"{source}: an image's URL must begin with https://.")
    try:
        if web:
            opener = request.build_opener(HttpsOnly)
            file = opener.open(request.Request(source, headers={"User-Agent": "fastvideo-cli"}), timeout=30)
        else:
            file = Path(source).open("rb")  # noqa: SIM115
        with file:
            data = read_up_to(file, MAX_IMAGE_BYTES)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"Cannot read the image {source}: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(f"The image {source} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB.")
    return data


def _to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        image, alpha = image.convert(image.mode[:-1]), image.getchannel("A")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers ignore a profile that does not fit, too
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
                or image
            )
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def open_image(data: bytes, source: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "WEBP"])
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise ValueError(f"its {times(*image.size)} pixels are over the limit of {MAX_IMAGE_PIXELS:,}")
        return _to_rgb(ImageOps.exif_transpose(image))
    except Image.UnidentifiedImageError:
        raise InputError(f"{source} is not a JPEG, PNG or WebP image.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {source}: {error}.") from None


def fit(image: Image.Image, height: int, width: int) -> Image.Image:
    """Scaled to cover the frame and cropped at the centre; never stretched."""
    return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
