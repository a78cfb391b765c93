"""Keeps what was computed from recent images, since each turn of a chat sends them all again."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_Value = TypeVar("_Value")
_MOST_BYTES = 256 * 2**20
_MOST_PIXEL_BYTES = 128 * 2**20
_ENTRY_BYTES = 1024


class ImageCache:
    """A cache of bounded size that drops the least recently used."""

    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._free = most_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()
        self._pixels: dict[Hashable, Any] = {}

    def keep_pixels(self, key: Hashable, pixels: Any, size: int) -> None:
        """Hold the latest image's pixels for its tower. They have a bound, as no tower may come for them."""
        self._pixels = {key: pixels} if size <= _MOST_PIXEL_BYTES else {}

    def take_pixels(self, key: Hashable) -> Any:
        """None unless they were kept."""
        return self._pixels.pop(key, None)

    def get(self, key: Hashable, compute: Callable[[], _Value], size_of: Callable[[_Value], int]) -> _Value:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                known: _Value = self._entries[key][0]
                return known
        value = compute()
        size = size_of(value) + _ENTRY_BYTES
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, size
                self._free -= size
            while self._free < 0:
                self._free += self._entries.popitem(last=False)[1][1]
        return value
