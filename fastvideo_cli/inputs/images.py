"""Read an input image as the RGB frame that a viewer would show: upright, in sRGB, and on white."""

import io
import warnings
from http.client import HTTPException, HTTPMessage
from pathlib import Path
from typing import IO
from urllib import request

import numpy as np
from PIL import Image, ImageCms, ImageOps

from fastvideo_cli.messages import InputError, times
from fastvideo_cli.settings.documents import MIB, read_up_to

FORMATS = ("JPEG", "PNG", "WEBP")
MAX_IMAGE_BYTES = 256 * MIB
MAX_IMAGE_PIXELS = 1 << 27


class HttpsOnly(request.HTTPRedirectHandler):
    def redirect_request(
        self, req: request.Request, fp: IO[bytes], code: int, msg: str, headers: HTTPMessage, newurl: str
    ) -> request.Request | None:
        if not newurl.startswith("https://"):
            raise OSError("it redirects away from https")
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def is_url(source: str) -> bool:
    return source.lower().startswith("https://")


def _open(source: str) -> IO[bytes]:
    if not is_url(source):
        return Path(source).open("rb")
    opener = request.build_opener(HttpsOnly)
    return opener.open(request.Request(source, headers={"User-Agent": "fastvideo-cli"}), timeout=30)


def fetch(source: str) -> bytes:
    if "://" in source and not is_url(source):
        raise InputError(f"{source}: an image's URL must begin with https://.")
    try:
        with _open(source) as file:
            data = read_up_to(file, MAX_IMAGE_BYTES)
    except (OSError, ValueError, HTTPException) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the image {source}: {reason}.") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(f"The image {source} is larger than the limit of {MAX_IMAGE_BYTES // MIB} MiB.")
    return data


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    if not image.has_transparency_data:
        return image, None
    opaque_mode = "L" if image.mode in ("L", "LA") else "RGB"
    with_alpha = image.convert(f"{opaque_mode}A")
    return with_alpha.convert(opaque_mode), with_alpha.getchannel("A")


def _to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(icc_profile), srgb, outputMode="RGB") or image
    except ImageCms.PyCMSError:  # viewers ignore a profile that does not fit, too
        return image


def to_rgb(image: Image.Image) -> Image.Image:
    icc_profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's own conversion clips
        grey = np.asarray(image) / 257  # 65535 / 255
        image = Image.fromarray(grey.round().astype(np.uint8))
    image, alpha = _split_alpha(image)
    if icc_profile:
        image = _to_srgb(image, icc_profile)
    image = image.convert("RGB")
    if alpha is None:
        return image
    background = Image.new("RGB", image.size, "white")
    return Image.composite(image, background, alpha)


def open_image(data: bytes, source: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise ValueError(f"its {times(*image.size)} pixels are over the limit of {MAX_IMAGE_PIXELS:,}")
        return to_rgb(ImageOps.exif_transpose(image))
    except Image.UnidentifiedImageError:
        raise InputError(f"{source} is not a JPEG, PNG or WebP image.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {source}: {error}.") from None


def is_still(file: IO[bytes]) -> bool:
    """Whether it is one picture of our formats, by its header."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return not getattr(Image.open(file, formats=FORMATS), "is_animated", False)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        return not isinstance(error, Image.UnidentifiedImageError)


def to_file(image: Image.Image) -> bytes:
    """A PNG that `open_image` reads as the frame that a viewer would show of `image`."""
    file = io.BytesIO()
    to_rgb(ImageOps.exif_transpose(image)).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def fit(image: Image.Image, height: int, width: int) -> Image.Image:
    """Scaled to cover the frame and cropped at the centre; never stretched."""
    return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
