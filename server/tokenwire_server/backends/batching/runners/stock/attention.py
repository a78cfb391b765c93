"""Attention over the paged cache in plain torch, for transformers' AttentionInterface.

Sequences of similar shape are padded into one group and computed together. The number of groups follows
the logarithm of the lengths and the memory that they take, not the number of sequences.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tokenwire_server.backends.batching.batch import BLOCK_TOKENS, Batch

# Padding a context shorter than this costs less than one more group does.
_SHORTEST_CONTEXT = 256
# A group copies its keys, a shared prefix once for each sequence, so a group of more tokens is split.
_GROUP_TOKENS = 2**18


@dataclass(frozen=True)
class CausalMask:
    """Stands in for the mask. Some models tell a layer's window to their mask and to nothing else."""

    window: int | None


def describe_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> CausalMask:
    if use_vmap:  # transformers sets it when a model lays a pattern of its own over the causal one
        raise NotImplementedError("the model has a custom attention mask")
    return CausalMask(local_size)


class PagedCache:
    """Keys and values as [slots, heads, head size], one pair for each attention call of a forward pass."""

    def __init__(self, block_count: int) -> None:
        self._slots = block_count * BLOCK_TOKENS
        self.layers: list[tuple[Tensor, Tensor]] = []

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        # Shape, type and device come from the tensors themselves, which no config describes as reliably.
        if index == len(self.layers):
            self.layers.append(
                (key.new_empty(self._slots, *key.shape[1:]), value.new_empty(self._slots, *value.shape[1:]))
            )
        return self.layers[index]


class _Group:
    """Padding repeats a sequence's last row and last slot, so that it never reads stale memory."""

    def __init__(self, batch: Batch, spans: NDArray[np.intp], device: torch.device) -> None:
        first, last = batch.row_starts[spans, None], batch.row_starts[spans + 1, None] - 1
        rows = np.minimum(first + np.arange((last - first).max() + 1), last)
        ends = batch.positions[last]
        columns = np.arange(ends.max() + 1)
        self.rows = torch.as_tensor(rows, device=device)
        self.slots = torch.as_tensor(_slots(batch, spans[:, None], np.minimum(columns, ends)), device=device)
        self._query_positions = torch.as_tensor(batch.positions[rows], device=device)[:, None, :, None]
        self._key_positions = torch.as_tensor(columns, device=device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def visible(self, window: int | None, repeats: int) -> Tensor:
        """[sequences, 1, repeats x queries, keys]"""
        if (window, repeats) not in self._masks:
            mask = self._key_positions <= self._query_positions
            if window is not None:
                mask &= self._key_positions > self._query_positions - window
            self._masks[window, repeats] = mask.repeat(1, 1, repeats, 1)
        return self._masks[window, repeats]


def _slots(batch: Batch, spans: NDArray[Any], positions: NDArray[Any]) -> NDArray[np.int64]:
    blocks = batch.block_tables[spans, positions // BLOCK_TOKENS]
    return np.asarray(blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS, np.int64)


class Step:
    """One forward pass's view of the batch, worked out once for each device that holds layers."""

    def __init__(self, batch: Batch, cache: PagedCache) -> None:
        self._batch = batch
        self._cache = cache
        self._calls = 0
        self._layouts: dict[torch.device, tuple[Tensor, list[_Group]]] = {}

    def store(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, list[_Group]]:
        """Write the next layer's [rows, heads, head size] keys and values, and return its whole cache."""
        if key.device not in self._layouts:
            self._layouts[key.device] = self._lay_out(key.device)
        slots, groups = self._layouts[key.device]
        keys, values = self._cache.layer(self._calls, key, value)
        self._calls += 1
        keys[slots] = key
        values[slots] = value
        return keys, values, groups

    def _lay_out(self, device: torch.device) -> tuple[Tensor, list[_Group]]:
        batch = self._batch
        counts = np.diff(batch.row_starts)
        contexts = np.maximum(batch.positions[batch.row_starts[1:] - 1] + 1, _SHORTEST_CONTEXT)
        shapes = np.ceil(np.log2(counts) / 2) * 64 + np.ceil(np.log2(contexts))
        groups = []
        for shape in np.unique(shapes):
            spans = np.flatnonzero(shapes == shape)
            parts = min(len(spans), -(-int(contexts[spans].sum()) // _GROUP_TOKENS))
            groups += [_Group(batch, part, device) for part in np.array_split(spans, parts)]
        slots = _slots(batch, np.repeat(np.arange(len(counts)), counts), batch.positions)
        return torch.as_tensor(slots, device=device), groups


def paged_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CausalMask,
    *,
    tokenwire_step: Step,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, head size] and returns [1, rows, heads, head size]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    keys, values, groups = tokenwire_step.store(key, value)
    heads, kv_heads = query.shape[1], key.shape[1]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = query.new_empty(len(query), heads, value.shape[-1])
    for group in groups:
        sequences, queries = group.rows.shape
        # Heads that share their keys become more queries of one head, so that no key is repeated.
        q = query[group.rows].transpose(1, 2).reshape(sequences, kv_heads, -1, query.shape[-1])
        k, v = (_gather(cache, group.slots) for cache in (keys, values))
        visible = group.visible(attention_mask.window, heads // kv_heads)
        if softcap is None and s_aux is None:
            mixed = scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scale)
        else:
            sinks = None if s_aux is None else s_aux.repeat_interleave(queries).view(1, kv_heads, -1, 1)
            mixed = _attend_by_hand(q @ k.transpose(2, 3) * scale, v, visible, softcap, sinks)
        output[group.rows] = mixed.reshape(sequences, heads, queries, -1).transpose(1, 2)
    return output[None], None


def _gather(cache: Tensor, slots: Tensor) -> Tensor:
    return cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)  # type: ignore[no-any-return]


def _attend_by_hand(
    scores: Tensor, values: Tensor, visible: Tensor, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:  # a sink takes a share of the attention and adds no value
        scores = torch.cat([scores, sinks.to(scores.dtype).expand(len(scores), -1, -1, -1)], dim=-1)
    weights = scores.softmax(dim=-1, dtype=torch.float32)[..., : values.shape[2]]
    return weights.to(values.dtype) @ values
