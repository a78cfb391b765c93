"""An encoder-decoder model's attention: within each input for the encoder, and paged for the decoder."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tokenwire_server.models import gpu

Indices = NDArray[np.int64]

# The keys and values that one call gathers. On a CPU they should still be in cache when they are read.
_CPU_GROUP_BYTES, _GPU_GROUP_BYTES = 2**21, 2**28


class DistanceBias:
    """T5's attention bias, by how far a key is before its query."""

    def __init__(self, table: Tensor, max_distance: int, is_causal: bool) -> None:
        """Half of the buckets are exact distances, and the others grow logarithmically."""
        distances = torch.arange(-max_distance, max_distance + 1)
        count = len(table) if is_causal else len(table) // 2
        exact, lengths = count // 2, distances.abs()
        scaled = (lengths.clamp(min=exact) / exact).log() / math.log(max_distance / exact) * (count - exact)
        buckets = torch.where(lengths < exact, lengths, (exact + scaled.long()).clamp(max=count - 1))
        if not is_causal:
            buckets += count * (distances < 0)
        self._table, self._reach = table[buckets.to(table.device)].T.contiguous(), max_distance

    def __call__(self, distances: Indices) -> Tensor:
        """[spans, heads, queries, keys] for distances of [spans, queries, keys]."""
        columns = gpu.upload(
            distances.clip(-self._reach, self._reach).ravel() + self._reach, self._table.device
        )
        return self._table.index_select(1, columns).view(-1, *distances.shape).transpose(0, 1)


@dataclass(frozen=True)
class Heads:
    count: int
    size: int
    scale: float | None
    dtype: torch.dtype
    device: torch.device

    @property
    def width(self) -> int:
        return self.count * self.size


class EncoderAttention:
    """Each input attends to all of itself, with no padding."""

    def __init__(self, lengths: Sequence[int], heads: Heads, bias: DistanceBias | None) -> None:
        self._lengths, self._heads = lengths, heads
        self._biases: list[Tensor | None] = [None] * len(lengths)
        if bias:
            positions = np.arange(max(lengths))
            longest = bias(positions[None, :, None] - positions)
            self._biases = [longest[..., :length, :length] for length in lengths]

    def __call__(self, joined: Tensor) -> Tensor:
        """`joined` has each row's queries, keys and values."""
        heads, outputs = self._heads, []
        parts = joined.view(1, -1, 3, heads.count, heads.size).permute(2, 0, 3, 1, 4)
        for own, bias in zip(parts.split_with_sizes(self._lengths, 3), self._biases, strict=True):
            query, key, value = own.unbind()
            output = scaled_dot_product_attention(query, key, value, bias, scale=heads.scale)
            outputs.append(output.transpose(1, 2).reshape(-1, heads.width))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


@dataclass(frozen=True, slots=True)
class Keys:
    """What one span's queries attend to."""

    queries: int
    slots: Indices
    # [queries, keys]: how far each key is before the query, or below 0 to hide it. None shows every key.
    distances: Indices | None = None


class _Group:
    """Neighbouring spans with as many queries each, whose keys are padded to one length."""

    def __init__(
        self, spans: Sequence[Keys], first_row: int, heads: Heads, bias: DistanceBias | None, buffer: Tensor
    ) -> None:
        count, queries, length = len(spans), spans[0].queries, max(len(span.slots) for span in spans)
        slots, distances = np.empty((count, length), np.int64), np.full((count, queries, length), -1)
        for span, own_slots, own_distances in zip(spans, slots, distances, strict=True):
            # Padding repeats a slot of the span's own. Any other may hold NaN, which no mask hides.
            own_slots[: len(span.slots)], own_slots[len(span.slots) :] = span.slots, span.slots[0]
            own_distances[:, : len(span.slots)] = 0 if span.distances is None else span.distances
        self._mask = bias(distances) if bias else None
        if distances.min() < 0:
            hidden = gpu.upload(distances[:, None] < 0, heads.device)
            self._mask = torch.where(
                hidden, -math.inf, buffer.new_zeros(()) if self._mask is None else self._mask
            )
        self._slots, self._gathered = gpu.upload(slots.ravel(), heads.device), buffer[: count * length]
        self._keys, self._values = self._gathered.view(count, length, 2, heads.count, -1).permute(
            2, 0, 3, 1, 4
        )
        self._heads, self._first_row, self._shape = (
            heads,
            first_row,
            (count, heads.count, queries, heads.size),
        )

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        heads, stride = self._heads, queries.stride(0)
        torch.index_select(cache, 0, self._slots, out=self._gathered)
        # One view in place of three, since a small model's step is mostly the cost of its calls.
        strides = (self._shape[2] * stride, heads.size, stride, 1)
        query = queries.as_strided(self._shape, strides, self._first_row * stride)
        output = scaled_dot_product_attention(query, self._keys, self._values, self._mask, scale=heads.scale)
        return output.transpose(1, 2).reshape(-1, heads.width)


class PagedAttention:
    """One step's self-attention or cross-attention in the decoder. All layers share its tables."""

    def __init__(self, spans: Sequence[Keys], heads: Heads, bias: DistanceBias | None = None) -> None:
        most_bytes = _CPU_GROUP_BYTES if heads.device.type == "cpu" else _GPU_GROUP_BYTES
        groups = [*_grouped(spans, most_bytes // (2 * heads.width * heads.dtype.itemsize))]
        slots = max(len(group) * len(span.slots) for group in groups for span in group)
        buffer = torch.empty(slots, 2 * heads.width, dtype=heads.dtype, device=heads.device)
        self._groups, row = list[_Group](), 0
        for group in groups:
            self._groups.append(_Group(group, row, heads, bias, buffer))
            row += len(group) * group[0].queries

    def __call__(self, queries: Tensor, cache: Tensor) -> Tensor:
        """`queries` is a linear layer's whole output, and each of its rows starts with the queries."""
        outputs = [group.attend(queries, cache) for group in self._groups]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _grouped(spans: Sequence[Keys], most_slots: int) -> Iterator[list[Keys]]:
    group, longest = list[Keys](), 0
    for span in spans:
        longest = max(longest, len(span.slots))
        if group and (span.queries != group[0].queries or (len(group) + 1) * longest > most_slots):
            yield group
            group, longest = [], len(span.slots)
        group.append(span)
    yield group
