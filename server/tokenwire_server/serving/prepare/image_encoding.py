"""Takes a chat's images through the model's processor and tower, within the call's buffers and deadline."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import DeadlineError, UnavailableError
from tokenwire_server.api.image_inputs import Image, ImageReader, PromptImages
from tokenwire_server.api.request import Envelope, Input
from tokenwire_server.serving.memory.buffers import MemoryAccount


def images_of(source: object) -> list[Image]:
    return source.images() if isinstance(source, Chat) else []


@dataclass(frozen=True)
class ImagePreparer:
    """One call's work on its images."""

    reader: ImageReader
    envelope: Envelope
    account: MemoryAccount
    is_over: Callable[[], bool]

    def described(self, source: Input) -> Input:
        """The input, with the prompt text of each image."""
        if not (isinstance(source, Chat) and (images := source.images())):
            return source

        def describe(image: Image) -> Image:
            self._check()
            return replace(image, text=self.reader.describe(image, self.envelope.cache_scope))

        with self.account.borrowed(self.reader.decoding_bytes(images), "the images"):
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
        self.account.take(size, "the images")
        with self.account.borrowed(self.reader.decoding_bytes(kept), "the images"):
            return self.reader.encode(kept, prompt_ids, self.envelope.cache_scope, self._check)

    def _check(self) -> None:
        if time.monotonic() >= self.envelope.deadline:
            raise DeadlineError
        if self.is_over():
            raise UnavailableError("the call has ended")
