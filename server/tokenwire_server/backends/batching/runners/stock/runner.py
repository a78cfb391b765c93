"""Drives a stock transformers decoder with all of a step's tokens laid out as one long row."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AttentionInterface, AttentionMaskInterface

from tokenwire_server.backends.batching.batch import BLOCK_TOKENS, Batch, Span
from tokenwire_server.backends.batching.runners.stock.attention import (
    PagedCache,
    Step,
    describe_mask,
    paged_attention,
)
from tokenwire_server.errors import UnsupportedError

_IMPLEMENTATION = "tokenwire"
AttentionInterface.register(_IMPLEMENTATION, paged_attention)
AttentionMaskInterface.register(_IMPLEMENTATION, describe_mask)


@contextmanager
def paged(model: Any) -> Iterator[None]:
    """Switch the model to paged attention for good, unless the block raises."""
    config = model.config.get_text_config(decoder=True)
    if not model.is_backend_compatible():
        raise UnsupportedError(f"{type(model).__name__} has attention that cannot be replaced")
    # A short comparison cannot see what these do to a long sequence.
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        raise UnsupportedError(f"it has {', '.join(sorted(kinds))} layers")
    stock = model.config._attn_implementation
    model.set_attn_implementation(_IMPLEMENTATION)
    try:
        yield
    except BaseException:
        model.set_attn_implementation(stock)
        raise


class TorchRunner:
    """The model must have been switched with `paged`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.allocate(1)

    @property
    def block_bytes(self) -> int:
        return sum(tensor[:BLOCK_TOKENS].nbytes for layer in self._cache.layers for tensor in layer)

    def cache_devices(self) -> set[torch.device]:
        return {keys.device for keys, _ in self._cache.layers}

    def allocate(self, block_count: int) -> None:
        self._cache = PagedCache(block_count)
        self.run(Batch.of([Span([0], 0, [0], 1)]))  # a forward pass creates the layers' tensors

    def run(self, batch: Batch) -> NDArray[np.float32]:
        def on_device(values: NDArray[np.int32]) -> torch.Tensor:
            return torch.as_tensor(values, dtype=torch.long, device=self._model.device)

        wanted = len(batch.logit_rows)
        with torch.inference_mode():
            output = self._model(
                input_ids=on_device(batch.token_ids)[None],
                position_ids=on_device(batch.positions)[None],
                use_cache=False,
                # On the CPU, where an index suits a last layer on any device.
                logits_to_keep=torch.as_tensor(batch.logit_rows if wanted else [0], dtype=torch.long),
                tokenwire_step=Step(batch, self._cache),
            )
            logits: NDArray[np.float32] = output.logits[0, :wanted].float().cpu().numpy()
        return logits
