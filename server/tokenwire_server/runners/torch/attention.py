"""What a stock model's attention layers call, through transformers' AttentionInterface."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch
from tokenwire_server.runners.torch.states import StateStep

IMPLEMENTATION = "tokenwire"


@dataclass(frozen=True)
class Scoring:
    """How one layer weighs its keys."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    batch_invariant: bool = False  # whether a position's bits must be the same in any step


def is_batch_invariant(module: torch.nn.Module) -> bool:
    """Whether the patch for 4-bit models has marked this decoder or attention module."""
    return getattr(module, "batch_invariant", False)


class Step(Protocol):
    """One forward pass's view of its batch."""

    batch: Batch
    adapted_paths: Collection[str]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, cache: "Layer", scoring: Scoring) -> Tensor:
        """Store the keys and values, and attend. All but the cache are [rows, heads, head size].

        A layer with a window finds its blocks in the batch's `window_tables`.
        """

    def adapt(
        self, path: str, is_head: bool, inputs: Tensor, output: Tensor, experts: Tensor | None = None
    ) -> None:
        """Add each row's adapter to a layer's output; see `Adapt`."""


Layer = tuple[Tensor, Tensor]


class PagedCache:
    """Keys and values as [slots, heads, head size], one pair for each attention call of a forward pass.

    A hybrid also has a tensor of slots for each of its convolutions and recurrences.
    """

    def __init__(self, block_count: int, state_count: int, window_count: int) -> None:
        self._block_count, self._state_count, self._window_count = block_count, state_count, window_count
        self.states: list[Tensor] = []
        self.layers: list[Layer] = []
        self.windows: list[int | None] = []  # of each layer

    def layer(self, index: int, key: Tensor, value: Tensor, window: int | None) -> Layer:
        # Shape, type and device come from the tensors themselves, which no config describes as reliably.
        if index == len(self.layers):
            slots = (self._window_count if window else self._block_count) * BLOCK_TOKENS
            self.layers.append(
                (key.new_empty(slots, *key.shape[1:]), value.new_empty(slots, *value.shape[1:]))
            )
            self.windows.append(window)
        return self.layers[index]

    def slots(self, index: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
        if index == len(self.states):
            self.states.append(torch.empty(self._state_count, *shape, dtype=torch.float32, device=device))
        return self.states[index]


@dataclass
class Pass:
    """The one keyword of ours that the model hands down to its layers."""

    step: Step
    cache: PagedCache
    states: StateStep
    calls: int = 0
    state_calls: int = 0
    normed: tuple[Tensor, Tensor] | None = None  # a fused layer's result, and the next layer's norm of it

    def next_layer(self, key: Tensor, value: Tensor, window: int | None) -> Layer:
        """The cache of the next attention call."""
        self.calls += 1
        return self.cache.layer(self.calls - 1, key, value, window)

    def next_slots(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """The slots of the next convolution or recurrence, whose state has this shape."""
        self.state_calls += 1
        return self.cache.slots(self.state_calls - 1, shape, device)


@dataclass(frozen=True)
class CausalMask:
    """Stands in for the mask. Some models tell a layer's window to their mask and to nothing else."""

    window: int | None


def _describe_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> CausalMask:
    if use_vmap:  # transformers sets it when a model lays a pattern of its own over the causal one
        raise NotImplementedError("the model has a custom attention mask")
    return CausalMask(local_size)


def _paged_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CausalMask,
    *,
    tokenwire: Pass,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, head size] and returns [1, rows, heads, head size]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    cache = tokenwire.next_layer(key, value, attention_mask.window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, attention_mask.window, softcap, s_aux, is_batch_invariant(module))
    return tokenwire.step.attend(query, key, value, cache, scoring)[None], None


AttentionInterface.register(IMPLEMENTATION, _paged_attention)
AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
