"""Drives a stock transformers decoder with all of a step's tokens laid out as one long row."""

from itertools import groupby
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
from tokenwire_server.model.adapters.hooks import AdapterHooks, Stretches

_IMPLEMENTATION = "tokenwire"
AttentionInterface.register(_IMPLEMENTATION, paged_attention)
AttentionMaskInterface.register(_IMPLEMENTATION, describe_mask)


def check_supported(model: Any) -> None:
    if not model.is_backend_compatible():
        raise UnsupportedError(f"{type(model).__name__} has attention that cannot be replaced")
    # A short comparison cannot see what these do to a long sequence.
    layer_types = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    if kinds := set(layer_types) - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"it has {', '.join(sorted(kinds))} layers")


class TorchRunner:
    """Switches the model to paged attention for good."""

    def __init__(self, model: Any, hooks: AdapterHooks) -> None:
        check_supported(model)
        model.set_attn_implementation(_IMPLEMENTATION)
        self._model = model
        self._hooks = hooks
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
        logit_starts = batch.logit_rows.searchsorted(batch.row_starts)
        adapted = self._hooks.applied(_stretches(batch, batch.row_starts), _stretches(batch, logit_starts))
        with torch.inference_mode(), adapted:
            output = self._model(
                input_ids=on_device(batch.token_ids)[None],
                position_ids=on_device(batch.positions)[None],
                use_cache=False,
                # A list: accelerate would move a tensor to the first GPU, and the head may be on another.
                logits_to_keep=batch.logit_rows.tolist() or [0],
                tokenwire_step=Step(batch, self._cache),
            )
            logits: NDArray[np.float32] = output.logits[0, :wanted].float().cpu().numpy()
        return logits


def _stretches(batch: Batch, starts: NDArray[Any]) -> Stretches:
    """Neighbouring spans with one adapter, as one slice of the rows that `starts` counts."""
    stretches = []
    for _, group in groupby(range(len(batch.adapters)), key=lambda span: id(batch.adapters[span])):
        spans = list(group)
        if adapter := batch.adapters[spans[0]]:
            stretches.append((slice(starts[spans[0]], starts[spans[-1] + 1]), adapter))
    return stretches
