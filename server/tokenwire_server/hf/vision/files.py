"""Decodes image files with Pillow, after their headers have shown what that will cost."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from typing import NamedTuple

import numpy as np
import PIL.Image
from PIL import ImageOps

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.image_inputs import Image
from tokenwire_server.api.limits import MAX_CHAT_PIXELS, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, check_size

# Pillow knows many more. Some of those are little tested, and EPS would start Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
# Measured peaks for a pixel, in Pillow and then in a processor's copies of the picture, rounded up.
_PIXEL_BYTES, _TRANSPARENT_PIXEL_BYTES, _WEBP_PIXEL_BYTES = 15, 17, 21
_WAITING_PIXEL_BYTES = 7  # while another picture is worked on: four in Pillow, and three in an array


class Header(NamedTuple):
    width: int
    height: int
    pixel_bytes: int


def read_headers(images: Sequence[Image]) -> list[Header]:
    """Raises if the images are over a limit."""
    headers = []
    for image in images:
        with _opened(image) as file:
            usual = _TRANSPARENT_PIXEL_BYTES if file.has_transparency_data else _PIXEL_BYTES
            headers.append(Header(*file.size, _WEBP_PIXEL_BYTES if file.format == "WEBP" else usual))
    pixels = sum(header.width * header.height for header in headers)
    check_size("chat.messages", pixels, MAX_CHAT_PIXELS, "pixels in all of its images")
    return headers


def decoding_bytes(headers: Sequence[Header], largest_copy: Callable[[int, int], int], together: bool) -> int:
    """The peak memory. `largest_copy` gives the pixels of that from a width and a height."""
    peak = max(largest_copy(width, height) * pixel_bytes for width, height, pixel_bytes in headers)
    waiting = sorted(header.width * header.height for header in headers)[:-1] if together else []
    return peak + sum(waiting) * _WAITING_PIXEL_BYTES


def decode(image: Image) -> PIL.Image.Image:
    """The picture upright and in 8-bit RGB, on white where it is transparent."""
    with _opened(image) as file:
        # A camera's JPEG may carry a preview or a depth map as further frames.
        if file.format != "MPO" and getattr(file, "is_animated", False):
            raise InvalidRequestError(image.field, "is animated; send one frame")
        ImageOps.exif_transpose(file, in_place=True)
        return _on_white(_in_8_bits(file) if file.mode.startswith("I") else file)


def _in_8_bits(grey: PIL.Image.Image) -> PIL.Image.Image:
    """Keep each value's high byte, as Pillow does for 16-bit colour. Its conversion of grey clips at 255."""
    values = np.asarray(grey)
    scaled = (values >> 8).astype(np.uint8)
    if (transparent := grey.info.get("transparency")) is not None:
        scaled[values == transparent] = 255
    return PIL.Image.fromarray(scaled)


def _on_white(picture: PIL.Image.Image) -> PIL.Image.Image:
    """As transformers' `convert_to_rgb`. Dropping the alpha would show the colour under it, mostly black."""
    if picture.has_transparency_data:
        white = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(
            white, picture if picture.mode == "RGBA" else picture.convert("RGBA")
        )
        del white
    return picture.convert("RGB")


@contextmanager
def _opened(image: Image) -> Iterator[PIL.Image.Image]:
    try:
        with PIL.Image.open(BytesIO(image.data), formats=_FORMATS) as file:
            check_size(image.field, file.width * file.height, MAX_IMAGE_PIXELS, "pixels")
            # Resizing takes memory for each row and each column, however few pixels those have.
            check_size(image.field, max(file.size), MAX_IMAGE_SIDE, "pixels on one side")
            yield file
    except (InvalidRequestError, MemoryError):
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise InvalidRequestError(
            image.field, f"has too many pixels: the limit is {MAX_IMAGE_PIXELS}"
        ) from None
    except PIL.UnidentifiedImageError:
        raise InvalidRequestError(image.field, "is not a JPEG, PNG, WebP, GIF or BMP file") from None
    except Exception as error:  # each decoder fails in its own way
        raise InvalidRequestError(image.field, f"is damaged: {str(error)[:100]}") from None
