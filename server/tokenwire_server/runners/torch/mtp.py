"""A multi-token head on the torch runner. It has no CUDA graphs."""

from dataclasses import replace

import torch

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import BLOCK_TOKENS
from tokenwire_server.models.spec import ModelSpec
from tokenwire_server.models.weights import Weights
from tokenwire_server.runners.torch.decoder import Decoder
from tokenwire_server.runners.torch.decoder.hidden_states import HiddenStates
from tokenwire_server.runners.torch.runner import TorchRunner


class TorchHead:
    """A Runner whose row at a position takes the hidden state of that position, and the next token.

    A row of logits leaves its own hidden state at the next position, for the next draft token.
    """

    def __init__(
        self, served: TorchRunner, spec: ModelSpec, weights: Weights, kernel_context: int = 0
    ) -> None:
        """With a `kernel_context` it runs on the Triton kernels, after a self-test up to that context."""
        if len(served.devices) > 1 or not isinstance(served.model, Decoder):
            raise UnsupportedError("the model is spread over several devices")
        self._served, self._width, self._dtype = served.model, spec.embedding.width, weights.dtype
        self._decoder = Decoder(spec, weights, bool(kernel_context), shared=served.model)
        self._runner = TorchRunner(self._decoder)
        if kernel_context:
            self._runner.use_kernels(kernel_context, None)
        own, hidden_bytes = self._runner.cache_spec, BLOCK_TOKENS * self._width * self._dtype.itemsize
        self.cache_spec = replace(own, full_bytes=own.full_bytes + hidden_bytes)
        self.run = self._runner.run

    @torch.inference_mode()
    def allocate(self, block_count: int, state_count: int = 0, window_count: int = 0) -> None:
        """From now on the served model keeps its hidden states. Capture its graphs after this."""
        self._runner.allocate(block_count)
        states = HiddenStates(block_count, self._width, self._dtype, self._decoder.device)
        self._served.hidden_states = self._decoder.hidden_states = states
