"""Paged attention in plain torch.

Sequences of similar shape are padded into one group and computed together. The number of groups follows
the logarithm of the lengths and the memory that they take, not the number of sequences.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.cache import KVLayer
from tokenwire_server.runners.torch.operations import Scoring

# Padding a context shorter than this costs less than one more group does.
_SHORTEST_CONTEXT = 256
# A group copies its keys, a shared prefix once for each sequence, so a group of more tokens is split.
_GROUP_TOKENS = 2**16


class _Group:
    """Sequences that attend together, each to its keys from the first that it can see.

    Padding repeats a sequence's last row and last slot, so that it never reads stale memory.
    """

    def __init__(
        self, batch: Batch, spans: NDArray[np.intp], window: int | None, device: torch.device
    ) -> None:
        first, last = batch.row_starts[spans, None], batch.row_starts[spans + 1, None] - 1
        rows = np.minimum(first + np.arange((last - first).max() + 1), last)
        starts, ends = _first_visible(batch.positions[first], window), batch.positions[last]
        columns = starts + np.arange((ends - starts).max() + 1)
        self.rows = gpu.upload(rows, device)
        self.slots = gpu.upload(_slots(batch, spans[:, None], np.minimum(columns, ends), window), device)
        self._query_positions = gpu.upload(batch.positions[rows], device)[:, None, :, None]
        self._last_visible = self._query_positions
        if batch.images:
            last_visible = batch.positions + batch.images.ahead_in(window)
            self._last_visible = gpu.upload(last_visible[rows], device)[:, None, :, None]
        self._key_positions = gpu.upload(columns, device)[:, None, None, :]
        self._window = window
        self._masks: dict[int, Tensor] = {}

    def visible(self, repeats: int) -> Tensor:
        """[sequences, 1, repeats x queries, keys]"""
        if repeats not in self._masks:
            mask = self._key_positions <= self._last_visible
            if self._window:
                mask &= self._key_positions > self._query_positions - self._window
            self._masks[repeats] = mask.repeat(1, 1, repeats, 1)
        return self._masks[repeats]


def _first_visible(positions: NDArray[Any], window: int | None) -> NDArray[Any]:
    return np.maximum(positions.astype(np.int64) - window + 1, 0) if window else np.zeros_like(positions)


def _slots(
    batch: Batch, spans: NDArray[Any], positions: NDArray[Any], window: int | None
) -> NDArray[np.int64]:
    blocks = (batch.window_tables if window else batch.block_tables)[spans, positions // BLOCK_TOKENS]
    return np.asarray(blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS, np.int64)


class PlainAttention:
    """One step's attention. It groups the batch once for each window size, on each device with layers."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self._layouts: dict[tuple[int | None, torch.device], tuple[Tensor, list[_Group]]] = {}

    def slots(self, window: int | None, device: torch.device) -> Tensor:
        """Each row's place in the cache. A layer with a window has blocks of its own."""
        return self._layout(window, device)[0]

    def attend(self, query: Tensor, cache: KVLayer, scoring: Scoring) -> Tensor:
        output = query.new_empty(*query.shape[:2], cache[1].shape[-1])
        for group in self._layout(scoring.window, query.device)[1]:
            output[group.rows] = _attend(query[group.rows], cache, group, scoring)
        return output

    def _layout(self, window: int | None, device: torch.device) -> tuple[Tensor, list[_Group]]:
        if (window, device) not in self._layouts:
            self._layouts[window, device] = self._lay_out(window, device)
        return self._layouts[window, device]

    def _lay_out(self, window: int | None, device: torch.device) -> tuple[Tensor, list[_Group]]:
        batch = self.batch
        counts = np.diff(batch.row_starts)
        starts = batch.positions[batch.row_starts[:-1]]
        contexts = np.maximum(starts + counts - _first_visible(starts, window), _SHORTEST_CONTEXT)
        shapes = np.ceil(np.log2(counts) / 2) * 64 + np.ceil(np.log2(contexts))
        groups = []
        for shape in np.unique(shapes):
            spans = np.flatnonzero(shapes == shape)
            parts = min(len(spans), -(-int(contexts[spans].sum()) // _GROUP_TOKENS))
            groups += [_Group(batch, part, window, device) for part in np.array_split(spans, parts)]
        slots = _slots(batch, np.repeat(np.arange(len(counts)), counts), batch.positions, window)
        return gpu.upload(slots, device), groups


def _attend(query: Tensor, cache: KVLayer, group: _Group, scoring: Scoring) -> Tensor:
    """Takes and returns [sequences, queries, heads, head size]."""
    (sequences, queries, heads, _), kv_heads = query.shape, cache[0].shape[1]
    # Heads that share their keys become more queries of one head, so that no key is repeated.
    q = query.transpose(1, 2).reshape(sequences, kv_heads, -1, query.shape[-1])
    k, v = (_gather(tensor, group.slots) for tensor in cache)
    visible = group.visible(heads // kv_heads)
    if scoring.softcap is None and scoring.sinks is None:
        mixed = scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=scoring.scale)
    else:
        sinks = scoring.sinks
        sinks = None if sinks is None else sinks.repeat_interleave(queries).view(1, kv_heads, -1, 1)
        mixed = _attend_by_hand(q @ k.transpose(2, 3) * scoring.scale, v, visible, scoring.softcap, sinks)
    return mixed.reshape(sequences, heads, queries, -1).transpose(1, 2)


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
