"""A chat's images: as the caller sent them, as prompt text, and as a backend takes them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.errors import InvalidRequestError


@dataclass(frozen=True, slots=True)
class Image:
    """An image file in a message."""

    data: bytes
    field: str  # the request field that errors name
    text: "ImageText | None" = None  # the preparer fills it in


@dataclass(frozen=True, slots=True)
class ImageText:
    """What the model's processor writes into a prompt for one image."""

    placeholder: str  # what the chat template writes
    expansion: str  # what takes its place
    token_id: int  # of the tokens that the tower's features replace
    token_count: int
    digest: bytes  # of the file, and of the reader that it passes through
    feature_bytes: int  # what the image holds in memory while its request is open


@dataclass(frozen=True, slots=True)
class RopeGrid:
    """An image's grid under M-RoPE, whose frequency pairs rotate by a token's time, row and column."""

    rows: int
    columns: int
    pair_axes: tuple[int, ...]  # 0 for time, 1 for row and 2 for column. Any later pairs rotate by time.


@dataclass(frozen=True, slots=True)
class PlacedImage:
    """An image in a prompt, with the tower's features."""

    digest: bytes
    positions: NDArray[np.int32]  # of its tokens, ascending
    # [tokens, depth, hidden]. The first replaces the embedding, and each other is added after a layer.
    features: NDArray[np.float32]
    grid: RopeGrid | None = None
    bidirectional: Sequence[range] = ()  # runs of positions that all attend to each other
    causal_without_window: bool = False  # they do so only in sliding layers


@dataclass(frozen=True, slots=True)
class PromptImages:
    """A prompt's images: `placed` for the batching engine, or else `inputs` and `tower` for `generate`."""

    placed: Sequence[PlacedImage] = ()
    inputs: Mapping[str, Any] | None = None
    tower: Any = None


class ImageReader(Protocol):
    """One model's processor and vision tower. Both methods are slow, and any thread may call them."""

    def decoding_bytes(self, images: Sequence[Image]) -> int:
        """The memory that decoding takes, from the files' headers. Raises if they are over a limit."""

    def describe(self, image: Image, cache_salt: str) -> ImageText: ...

    def encode(
        self, images: Sequence[Image], prompt_ids: Sequence[int], cache_salt: str, check: Callable[[], None]
    ) -> PromptImages:
        """Encode the described images that a prompt has tokens for. `check` raises once the call is over."""


@dataclass(frozen=True)
class NoImages:
    """The ImageReader of a model that takes none. It refuses each with this reason."""

    reason: str

    def describe(self, image: Image, cache_salt: str = "") -> NoReturn:
        raise InvalidRequestError(image.field, f"is an image, and {self.reason}")

    def decoding_bytes(self, images: Sequence[Image]) -> NoReturn:
        self.describe(images[0])

    def encode(self, images: Sequence[Image], *_: Any, **__: Any) -> NoReturn:
        self.describe(images[0])
