"""Draws inputs: texts, pictures and chats. Each is new, and a run always draws the same ones."""

import io
import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_WORDS = (Path(__file__).parents[1] / "text.txt").read_text().split()
_draw = random.Random(0)


def text(shortest: int, longest: int | None = None) -> str:
    """Running text of that many words."""
    start, count = _draw.randrange(len(_WORDS)), _draw.randint(shortest, longest or shortest)
    return " ".join(_WORDS[(start + index) % len(_WORDS)] for index in range(count))


def texts(count: int, shortest: int, longest: int) -> list[str]:
    return [text(shortest, longest) for _ in range(count)]


def picture(width: int, height: int) -> bytes:
    """A JPEG of blurred patches of colour."""
    patches = np.frombuffer(_draw.randbytes(8 * 8 * 3), np.uint8).reshape(8, 8, 3)
    file = io.BytesIO()
    Image.fromarray(patches).resize((width, height)).save(file, "JPEG")
    return file.getvalue()


def turns(count: int) -> list[dict[str, Any]]:
    """A chat that ends with the assistant's turn, if `count` is even."""
    return [{"role": ("user", "assistant")[index % 2], "content": text(4, 10)} for index in range(count)]


def tools(count: int) -> list[dict[str, Any]]:
    schema = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    functions = ({"name": f"tool_{n}", "description": text(4, 8), "parameters": schema} for n in range(count))
    return [{"type": "function", "function": function} for function in functions]
