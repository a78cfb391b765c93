"""One model's way from image files to what its backend takes: its processor, and its tower."""

import hashlib
import logging
import threading
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenwire_server.api.errors import InvalidRequestError, LoadError, WrongTaskError, explained
from tokenwire_server.api.image_inputs import Image, ImageText, PromptImages
from tokenwire_server.hf.vision import files
from tokenwire_server.hf.vision.adapters import TowerAdapter
from tokenwire_server.hf.vision.cache import ImageCache
from tokenwire_server.hf.vision.families import image_family
from tokenwire_server.hf.vision.features import Features, run_tower, token_bytes
from tokenwire_server.hf.vision.processor import largest_copy, load_processor, read_ahead
from tokenwire_server.hf.vision.tower import Tower
from tokenwire_server.models.files.source import Source

log = logging.getLogger(__name__)

_TYPE_IDS = ("token_type_ids", "mm_token_type_ids")


class TowerReader:
    """An ImageReader for the served model or one adapter. It loads its parts at the first image."""

    def __init__(
        self,
        tower: Tower,
        cache: ImageCache,
        sources: Sequence[Source],
        tokenizer: Any,
        adapter: TowerAdapter | None,
        is_batched: bool,
        bidirectional_tokens: int,
    ) -> None:
        read_ahead(sources)
        self._base, self._cache, self._sources = tower, cache, sources
        self._tokenizer, self._adapter, self._is_batched = tokenizer, adapter, is_batched
        self._bidirectional_tokens = bidirectional_tokens
        # In each digest, since two readers' towers may differ where their decoders share prefixes.
        self._identity = uuid.uuid4().bytes
        self._lock = threading.Lock()
        self._tower: Any = None
        self._processor: Any = None

    def load(self) -> None:
        with self._lock, explained("cannot load what images need"):
            if self._tower is None:
                base = self._base.model()
                self._processor = load_processor(self._sources, self._tokenizer, base.config)
                self._placeholder = str(self._processor.image_token)
                self._token_id = int(base.config.image_token_id)
                self._tower = self._adapter.applied_to(base) if self._adapter else base

    def decoding_bytes(self, images: Sequence[Image]) -> int:
        headers = files.read_headers(images)  # first, so that no file over a limit loads a tower
        self._load_for_request()
        # `generate` takes the processor's output for all images at once.
        return files.decoding_bytes(
            headers, partial(largest_copy, self._processor.image_processor), together=not self._is_batched
        )

    def describe(self, image: Image, cache_salt: str) -> ImageText:
        digest = self._identity + hashlib.sha256(image.data).digest()
        compute = partial(self._describe, image, digest, cache_salt)
        return self._cache.get(("text", cache_salt, digest), compute, lambda text: len(text.expansion))

    def encode(
        self, images: Sequence[Image], prompt_ids: Sequence[int], cache_salt: str, check: Callable[[], None]
    ) -> PromptImages:
        if not self._is_batched:
            check()
            return PromptImages(inputs=self._generate_inputs(images, prompt_ids), tower=self._tower)
        positions = np.flatnonzero(np.asarray(prompt_ids) == self._token_id).astype(np.int32)
        placed = []
        for image in images:
            check()
            assert image.text
            key = ("features", cache_salt, image.text.digest)
            compute = partial(self._features, image, image.text.digest, cache_salt)
            features = self._cache.get(key, compute, lambda each: each.values.nbytes)
            own, positions = np.split(positions, [image.text.token_count])
            placed.append(features.placed(image.text.digest, own, image_family(self._tower.config)))
        return PromptImages(placed)

    def _describe(self, image: Image, digest: bytes, cache_salt: str) -> ImageText:
        """Only the latest pixels are kept, so that a chat that proves too long has held no more."""
        inputs = self._processed([image])
        token_ids = inputs["input_ids"][0].tolist()
        text = self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        count = token_ids.count(self._token_id)
        size = sum(tensor.nbytes for tensor in inputs.values())
        if self._is_batched:
            if image_family(self._tower.config).bidirectional and count > self._bidirectional_tokens:
                problem = f"has {count} tokens, and more than {self._bidirectional_tokens}"
                raise InvalidRequestError(image.field, f"{problem} need a server with --backend generate")
            self._cache.keep_pixels((cache_salt, digest), inputs, size)
            size = count * token_bytes(self._tower.config)
        return ImageText(self._placeholder, text, self._token_id, count, digest, size)

    def _features(self, image: Image, digest: bytes, cache_salt: str) -> Features:
        inputs = self._cache.take_pixels((cache_salt, digest)) or self._processed([image])
        return run_tower(self._tower, self._on_tower(inputs))

    def _generate_inputs(self, images: Sequence[Image], prompt_ids: Sequence[int]) -> dict[str, Tensor]:
        """What the processor would give for the whole prompt, less its ids and mask."""
        inputs = self._processed(images)
        is_image = inputs.pop("input_ids") == self._token_id
        inputs.pop("attention_mask", None)
        for name in inputs.keys() & _TYPE_IDS:
            inputs[name] = (torch.tensor([prompt_ids]) == self._token_id) * inputs[name][is_image][0]
        return self._on_tower(inputs)

    def _on_tower(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        device, dtype = self._tower.device, self._tower.dtype
        return {name: t.to(device, dtype if t.is_floating_point() else None) for name, t in inputs.items()}

    def _load_for_request(self) -> None:
        try:
            self.load()
        except LoadError as error:
            log.error("%s", error)
            raise WrongTaskError("the model cannot take images; the server's log has the cause") from None

    def _processed(self, images: Sequence[Image]) -> dict[str, Tensor]:
        self._load_for_request()
        pictures = [files.decode(image) for image in images]
        options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
        try:
            return dict(self._processor(text=[self._placeholder * len(images)], images=[pictures], **options))
        except (ValueError, ZeroDivisionError) as error:  # as for a very narrow image
            problem = f"the model's processor refused it: {str(error)[:200]}"
            raise InvalidRequestError(images[0].field, problem) from None
