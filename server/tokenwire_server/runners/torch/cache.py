"""The tensors of the torch runner's KV cache and recurrent state."""

import torch
from torch import Tensor

from tokenwire_server.engine.batch import BLOCK_TOKENS

KVLayer = tuple[Tensor, Tensor]  # keys and values, each [slots, heads, head size]


class PagedCache:
    """The KV cache and state slots. The first forward pass makes the tensors, as it knows their shapes.

    The decoder gives each attention layer, convolution and recurrence a number.
    """

    def __init__(self, block_count: int, state_count: int, window_count: int) -> None:
        self._block_count, self._state_count, self._window_count = block_count, state_count, window_count
        self.layers: dict[int, KVLayer] = {}
        self.windows: dict[int, int | None] = {}  # of each layer
        self.states: dict[int, Tensor] = {}

    def layer(self, number: int, key: Tensor, value: Tensor, window: int | None) -> KVLayer:
        if number not in self.layers:
            slots = (self._window_count if window else self._block_count) * BLOCK_TOKENS
            self.layers[number] = (
                key.new_empty(slots, *key.shape[1:]),
                value.new_empty(slots, *value.shape[1:]),
            )
            self.windows[number] = window
        return self.layers[number]

    def joined_layer(self, number: int, rows: Tensor) -> Tensor:
        """A layer whose slots have a token's keys and values side by side, so that one copy moves both."""
        return (self.layers.get(number) or self.layer(number, rows, rows[:, :0], None))[0]

    def slots(self, number: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
        if number not in self.states:
            self.states[number] = torch.empty(self._state_count, *shape, dtype=torch.float32, device=device)
        return self.states[number]
