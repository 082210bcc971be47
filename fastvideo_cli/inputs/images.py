"""Read an input image as the RGB frame that a viewer would show: upright, in sRGB, and on white."""

import io
import warnings
from typing import IO

import numpy as np
from PIL import Image, ImageCms, ImageOps

from fastvideo_cli.messages import InputError, warn

FORMATS = ("JPEG", "PNG", "WEBP")
MAX_IMAGE_PIXELS = 1 << 27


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


def _turn_upright(image: Image.Image, source: str) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # Pillow's reader of EXIF raises whatever the damage happens to cause
        warn(f"{source} has damaged EXIF data. Its pixels are used, perhaps without a rotation that was noted there.")


def open_image(data: bytes, source: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"):  # of its size, which has our own limit, and of its metadata
            image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        _turn_upright(image, source)
        return to_rgb(image)
    except Image.DecompressionBombError:
        raise InputError(f"{source} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels for an image.") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{source} is not a JPEG, PNG or WebP image, or its header is damaged.") from None
    except (OSError, ValueError, SyntaxError) as error:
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
    upright = image.copy()
    _turn_upright(upright, "The image")
    to_rgb(upright).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def fit(image: Image.Image, height: int, width: int) -> Image.Image:
    """Scaled to cover the frame and cropped at the centre; never stretched."""
    return ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
