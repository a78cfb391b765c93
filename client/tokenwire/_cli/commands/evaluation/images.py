"""Puts a row's images into its messages, where TRL and LLaMA-Factory show them to the model."""

import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenwire._cli.rows.turns import Messages, parsed

IMAGE_NAMES = ("images", "image")
_MARK = "<image>"  # in the text of LLaMA-Factory's and LLaVA's rows
_MAX_FILE_BYTES = 2**28
_SLOT = object()  # stands for the next of the row's images


def images_in(fields: Mapping[str, Any]) -> list[Any]:
    name, *others = [name for name in IMAGE_NAMES if fields.get(name)] or [""]
    if others:
        raise ValueError("it has both images and image; remove one")
    value = fields[name] if name else []
    if isinstance(value, str) and value.startswith("["):
        value = parsed(name, value)
    return value if isinstance(value, list) else [value]


def with_images(messages: Messages, images: Sequence[Any], folder: Path) -> Messages:
    """Images that no message has a place for go before the text of the first user's message."""
    parts = [_parts(message.get("content"), bool(images), folder) for message in messages]
    slots = sum(each.count(_SLOT) for each in parts)
    user = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if not slots and user is not None:
        parts[user][:0], slots = [_SLOT] * len(images), len(images)
    if slots != len(images):
        raise ValueError(f"its messages have places for {slots} images, and it has {len(images)}")
    unplaced, placed = iter(images), []
    for message, own in zip(messages, parts, strict=True):
        if not all(isinstance(part, str) for part in own):
            content = [_image(next(unplaced), folder) if part is _SLOT else part for part in own]
            placed.append(message | {"content": content})
        else:
            placed.append(message | {"content": "".join(own)} if "content" in message else message)
    return placed


def _parts(content: Any, has_images: bool, folder: Path) -> list[Any]:
    if isinstance(content, list):
        return [_part(part, folder) for part in content]
    if not isinstance(content, str | None):
        raise ValueError(f"a message's content must be text or a list of parts, not {reprlib.repr(content)}")
    texts = content.split(_MARK) if content and has_images else [content]
    return [part for text in texts for part in (_SLOT, text) if part][1:]


def _part(part: Any, folder: Path) -> Any:
    match part:
        case {"type": "image" | "image_url"}:
            own = next(filter(None, map(part.get, ("image", "image_url", "path", "url"))), None)
            return _SLOT if own is None else _image(own, folder)
        case {"text": str(text)}:
            return text
    raise ValueError(f"a part of a message must be a text or an image, not {reprlib.repr(part)}")


def _image(value: Any, folder: Path) -> Any:
    """The image as the client takes it. A file is read for each call, so that memory holds few."""
    if isinstance(value, dict):  # as `datasets` saves an image, or as OpenAI's API takes one
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise ValueError(f"an image must be a path, a data: URL or bytes, not {reprlib.repr(value)}")
    if value.startswith(("data:", "http://", "https://")):  # the client says that it fetches nothing
        return {"type": "image_url", "image_url": {"url": value}}
    path = next((path for path in (folder / value, Path(value)) if os.path.isfile(path)), None)  # noqa: PTH113
    if path is None or not os.access(path, os.R_OK):
        raise ValueError(f"cannot read the image {value[:200]!r}, from {folder} or from the current folder")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"the image {path} is larger than {_MAX_FILE_BYTES:,} bytes")
    return path
