"""A multi-token head on the native runner."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, HostLogits
from tokenwire_server.engine.image_rows import ImageRows
from tokenwire_server.models.spec import Linear, ModelSpec, Router
from tokenwire_server.models.weights import Weights
from tokenwire_server.runners.cpu.packing import huge_pages
from tokenwire_server.runners.cpu.runner import NativeRunner


class NativeHead:
    """A Runner whose row at a position takes the hidden state of that position, and the next token.

    A row of logits leaves its own hidden state at the next position, for the next draft token.
    """

    def __init__(self, served: NativeRunner, spec: ModelSpec, weights: Weights) -> None:
        joined = spec.hidden_input
        assert joined
        is_16_bit, routers = weights.dtype != torch.float32, {router.logits for router in spec.all(Router)}
        # No reply depends on a draft, so 8 bits are enough.
        kinds = {linear.path: "int8" for linear in spec.all(Linear) if is_16_bit and linear not in routers}
        self._served, self._runner = served, served.with_own_layers(spec, weights, kinds)
        # Each half of the input is a norm and a linear layer, as is a model without layers.
        self._token_half, self._hidden_half = (
            self._runner.with_spec(ModelSpec(spec.embedding, (), norm, linear, spec.vocabulary_rows), weights)
            for norm, linear in ((joined.token_norm, joined.token), (joined.hidden_norm, joined.hidden))
        )
        self._hidden_states = np.empty((0, spec.embedding.width), np.float16 if is_16_bit else np.float32)
        self._hidden_bytes = BLOCK_TOKENS * spec.embedding.width * self._hidden_states.itemsize
        own = self._runner.cache_spec
        self.cache_spec = replace(own, full_bytes=own.full_bytes + self._hidden_bytes)

    def allocate(self, block_count: int, state_count: int = 0, window_count: int = 0) -> None:
        """From now on the served model keeps its hidden states."""
        for runner in (self._runner, self._token_half, self._hidden_half):
            runner.allocate(block_count)
        memory, before = huge_pages(block_count * self._hidden_bytes).numpy(), self._hidden_states
        self._hidden_states = memory.view(before.dtype).reshape(-1, before.shape[1])
        self._served.hidden_states = self._hidden_states

    def run(self, batch: Batch) -> HostLogits:
        every_row = replace(batch, logit_rows=np.arange(len(batch.token_ids), dtype=np.int32))
        before = self._hidden_states[batch.slots()].astype(np.float32)
        hidden = self._hidden_half.run(_with_inputs(every_row, before)).values
        own = np.empty((len(batch.logit_rows), before.shape[1]), np.float32)
        with np.errstate(all="ignore"):  # an overflow spoils only a draft
            inputs = hidden + self._token_half.run(every_row).values
            logits = self._runner.forward(_with_inputs(batch, inputs), own)
            self._hidden_states[batch.slots(ahead=1)[batch.logit_rows]] = own
        return logits


def _with_inputs(batch: Batch, inputs: NDArray[np.float32]) -> Batch:
    """The batch with these rows in place of its embeddings, as an image's features are."""
    rows, zeros = np.arange(len(inputs), dtype=np.int32), np.zeros((2, len(inputs)), np.int32)
    return replace(batch, images=ImageRows(rows, inputs[:, None], zeros, np.empty(0, np.int32), zeros))
