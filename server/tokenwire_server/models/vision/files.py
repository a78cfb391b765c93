"""Decodes image files with Pillow, after their headers have shown what that will cost."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO

import PIL.Image
from PIL import ImageOps

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.images import Image
from tokenwire_server.api.limits import MAX_CHAT_PIXELS, MAX_IMAGE_PIXELS, check_size

# Pillow knows many more. Some of those are little tested, and EPS would start Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_PIXEL_BYTES = 7  # four in Pillow, and three in the processor's array


def decoding_bytes(images: Sequence[Image]) -> int:
    """The memory for the largest image, since they are decoded one at a time."""
    sizes = []
    for image in images:
        with _opened(image) as file:
            sizes.append(file.width * file.height)
    check_size("chat.messages", sum(sizes), MAX_CHAT_PIXELS, "pixels in all of its images")
    return max(sizes) * _PIXEL_BYTES


def decode(image: Image) -> PIL.Image.Image:
    """The picture in RGB and upright, as transformers' own `load_image` gives it."""
    with _opened(image) as file:
        # A camera's JPEG may carry a preview or a depth map as further frames.
        if file.format != "MPO" and getattr(file, "is_animated", False):
            raise InvalidRequestError(image.field, "is animated; send one frame")
        ImageOps.exif_transpose(file, in_place=True)
        return file.convert("RGB")


@contextmanager
def _opened(image: Image) -> Iterator[PIL.Image.Image]:
    try:
        with PIL.Image.open(BytesIO(image.data), formats=_FORMATS) as file:
            check_size(image.field, file.width * file.height, MAX_IMAGE_PIXELS, "pixels")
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
