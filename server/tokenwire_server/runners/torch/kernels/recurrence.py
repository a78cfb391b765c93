"""The causal convolution and the linear recurrence of hybrid models, straight from one slot into another.

A program takes one span and loops over its tokens, so prefill and decode share a launch whose grid does not
depend on their lengths. ../recurrence.py is the reference, and says what is computed.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.engine.batch import Batch
from tokenwire_server.runners.torch.kernels import launching

SPAN_COLUMNS = 4
_SPAN = tl.constexpr(SPAN_COLUMNS)
_ROW_TILE, _CHANNEL_TILE = tl.constexpr(16), tl.constexpr(128)
_STATE_TILE_VALUES = 4096  # how many values of the state a program keeps in registers


def span_table(batch: Batch) -> NDArray[np.int32]:
    """Each span's first and end row, the slot that it reads (-1 at a sequence's start) and the one it writes.

    Zeros are padding: a span of no rows.
    """
    first, (before, after) = batch.row_starts[:-1], batch.state_slots.T
    before = np.where(batch.positions[first] == 0, -1, before)
    return np.stack([first, batch.row_starts[1:], before, after], axis=1, dtype=np.int32)


@triton.jit
def _span(spans: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    span = spans + tl.program_id(0) * _SPAN
    return tl.load(span), tl.load(span + 1), tl.load(span + 2).to(tl.int64), tl.load(span + 3).to(tl.int64)


@triton.jit
def _inputs(
    x: tl.tensor,
    history: tl.tensor,
    tokens: tl.tensor,
    wanted: tl.tensor,
    earliest: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """The inputs of a span's `tokens`. A negative token counts back from the end of its `history`."""
    new = tl.load(x + tokens * CHANNELS, wanted & (tokens >= 0), other=0.0)
    return new + tl.load(history + tokens * CHANNELS, wanted & (tokens < 0) & (tokens >= earliest), other=0.0)


@triton.jit
def _convolve(
    x: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    slots: tl.tensor,
    spans: tl.tensor,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    KEPT_TILE: tl.constexpr,
) -> None:
    first, end, before, after = _span(spans)
    if first < end:
        channels = (tl.program_id(1) * _CHANNEL_TILE + tl.arange(0, _CHANNEL_TILE))[None, :]
        real = channels < CHANNELS
        new, history = x + first * CHANNELS + channels, slots + (before + 1) * KEPT * CHANNELS + channels
        earliest = tl.where(before < 0, 0, -KEPT)
        for start in range(0, end - first, _ROW_TILE):
            tokens = (start + tl.arange(0, _ROW_TILE))[:, None]
            mask = real & (tokens < end - first)
            total = tl.zeros([_ROW_TILE, _CHANNEL_TILE], tl.float32) + tl.load(bias + channels, real, 0.0)
            for tap in tl.static_range(KEPT + 1):
                weight = tl.load(weights + tap * CHANNELS + channels, real, other=0.0)
                total += weight * _inputs(new, history, tokens + tap - KEPT, mask, earliest, CHANNELS)
            tl.store(y + (first + tokens) * CHANNELS + channels, total, mask)
        places = tl.arange(0, KEPT_TILE)[:, None]
        kept = real & (places < KEPT)
        last = _inputs(new, history, end - first - KEPT + places, kept, earliest, CHANNELS)
        tl.store(slots + (after * KEPT + places) * CHANNELS + channels, last, kept)


@triton.jit
def _scan(
    output: tl.tensor,
    values: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    log_decays: tl.tensor,
    rates: tl.tensor,
    slots: tl.tensor,
    spans: tl.tensor,
    DELTA_RULE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    first, end, before, after = _span(spans)
    if first < end:
        head, places = tl.program_id(1), tl.arange(0, KEY_TILE)[:, None]
        columns = tl.program_id(2) * VALUE_TILE + tl.arange(0, VALUE_TILE)
        offsets = (head * KEY + places) * VALUE + columns[None, :]
        mask = (places < KEY) & (columns < VALUE)[None, :]
        state = tl.zeros([KEY_TILE, VALUE_TILE], tl.float32)
        if before >= 0:
            state = tl.load(slots + before * (HEADS * KEY * VALUE) + offsets, mask, other=0.0)
        for row in range(first, end):
            at = row * HEADS + head
            state *= tl.exp(tl.load(log_decays + at))
            key = tl.load(keys + at * KEY + places, places < KEY, other=0.0)
            value = tl.load(values + at * VALUE + columns, columns < VALUE, other=0.0)
            if DELTA_RULE:
                value -= tl.sum(key * state, 0)
            state += key * (value * tl.load(rates + at))[None, :]
            query = tl.load(queries + at * KEY + places, places < KEY, other=0.0)
            tl.store(output + at * VALUE + columns, tl.sum(query * state, 0), columns < VALUE)
        tl.store(slots + after * (HEADS * KEY * VALUE) + offsets, state, mask)


def convolve(spans: Tensor, weights: Tensor, bias: Tensor, slots: Tensor, x: Tensor) -> Tensor:
    (_, kept, channels), y = slots.shape, x.new_empty(x.shape)
    launching.launch(
        _convolve,
        (len(spans), triton.cdiv(channels, _CHANNEL_TILE.value)),
        *(x.contiguous(), y, weights, bias, slots, spans),
        CHANNELS=channels,
        KEPT=kept,
        KEPT_TILE=triton.next_power_of_2(kept),
    )
    return y


def scan(spans: Tensor, delta_rule: bool, slots: Tensor, *inputs: Tensor) -> Tensor:
    _, heads, key, value = slots.shape
    output = torch.empty_like(inputs[0], memory_format=torch.contiguous_format)
    key_tile = triton.next_power_of_2(key)
    value_tile = min(triton.next_power_of_2(value), max(1, _STATE_TILE_VALUES // key_tile))
    launching.launch(
        _scan,
        (len(spans), heads, triton.cdiv(value, value_tile)),
        *(output, *(rows.contiguous() for rows in inputs), slots, spans),
        DELTA_RULE=delta_rule,
        HEADS=heads,
        KEY=key,
        VALUE=value,
        KEY_TILE=key_tile,
        VALUE_TILE=value_tile,
    )
    return output
