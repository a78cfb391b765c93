"""Takes a chat's images through the model's processor and tower, within the call's buffers and deadline."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import DeadlineError, InvalidRequestError, UnavailableError
from tokenwire_server.api.image_inputs import Image, ImageReader, PromptImages
from tokenwire_server.api.request import Input
from tokenwire_server.serving.memory.buffers import MemoryAccount


def images_of(source: object) -> list[Image]:
    return source.images() if isinstance(source, Chat) else []


@dataclass(frozen=True)
class ImagePreparer:
    """One call's work on its images. `reader` is the reason instead, if the model takes none."""

    reader: ImageReader | str
    account: MemoryAccount = field(default_factory=MemoryAccount)
    cache_salt: str = ""
    deadline: float = math.inf
    is_over: Callable[[], bool] = lambda: False

    def described(self, source: Input) -> Input:
        """The input, with the prompt text of each image."""
        if not (isinstance(source, Chat) and (images := source.images())):
            return source
        reader = self._reader_of(images)

        def describe(image: Image) -> Image:
            self._check()
            return replace(image, text=reader.describe(image, self.cache_salt))

        with self.account.borrowed(reader.decoding_bytes(images), "the images"):
            return source.with_images(describe)

    def encoded(self, described: Input, prompt_ids: Sequence[int]) -> PromptImages | None:
        """The images that truncation has left in the prompt, which are the last ones."""
        kept: list[Image] = []
        tokens = size = 0
        for image in reversed(images_of(described)):
            assert image.text
            if (tokens := tokens + image.text.token_count) > prompt_ids.count(image.text.token_id):
                break
            kept.insert(0, image)
            size += image.text.feature_bytes
        if not kept:
            return None
        reader = self._reader_of(kept)
        self.account.take(size, "the images")
        with self.account.borrowed(reader.decoding_bytes(kept), "the images"):
            return reader.encode(kept, prompt_ids, self.cache_salt, self._check)

    def _reader_of(self, images: Sequence[Image]) -> ImageReader:
        if isinstance(self.reader, str):
            raise InvalidRequestError(images[0].field, self.reader)
        return self.reader

    def _check(self) -> None:
        if time.monotonic() >= self.deadline:
            raise DeadlineError
        if self.is_over():
            raise UnavailableError("the call has ended")
