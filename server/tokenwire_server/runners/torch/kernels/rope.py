"""One kernel for all that lies between the QKV product and attention: head norms, rope, the cache write."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.pages import Pages, slots_of_rows
from tokenwire_server.runners.torch.kernels.residual import RmsNorm, norm_arguments

_TILE_VALUES = 1024  # a program takes whole heads, and about this many values


@dataclass(frozen=True)
class Rotation:
    """What is done to each head of the queries and the keys: any norm, and then rope."""

    query_norm: RmsNorm | None
    key_norm: RmsNorm | None
    pairs: int  # a head's first values form this many pairs, and the rest pass through
    interleaved: bool  # pairs are neighbours; otherwise they lie `pairs` apart
    angles: tuple[Tensor, Tensor] | None = None  # a step's cosines and sines, [rows, at least pairs]

    def plain(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return self._plain(query, self.query_norm), self._plain(key, self.key_norm)

    def _plain(self, heads: Tensor, norm: RmsNorm | None) -> Tensor:
        heads = norm.plain(heads) if norm else heads.to(torch.float32, copy=True)
        if self.angles:
            cos, sin = (part[:, None, : self.pairs] for part in self.angles)
            rotated = heads[..., : 2 * self.pairs]
            x, y = (rotated[..., ::2], rotated[..., 1::2]) if self.interleaved else rotated.chunk(2, dim=-1)
            x[:], y[:] = x * cos - y * sin, y * cos + x * sin
        return heads


@triton.jit
def _rotated(
    heads: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_stride: tl.tensor,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Load the heads at these addresses, and norm and rotate them. The first three are [heads, 1]."""
    columns = tl.arange(0, HEAD_TILE)[None, :]
    x = tl.load(heads + columns, real & (columns < HEAD), other=0.0).to(tl.float32)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / HEAD + epsilon)[:, None]
        x *= inverse_rms * tl.load(weight + columns, columns < HEAD, other=0.0)
    if cos is not None:
        if INTERLEAVED:
            pair, is_first, partners = columns // 2, columns % 2 == 0, columns ^ 1
        else:
            pair, is_first, partners = columns % PAIRS, columns < PAIRS, (columns + PAIRS) % (2 * PAIRS)
        paired = columns < 2 * PAIRS
        partner = tl.load(heads + partners, real & paired, other=0.0).to(tl.float32)
        if weight is not None:
            partner *= inverse_rms * tl.load(weight + partners, paired, other=0.0)
        angles = rows * angle_stride + pair
        x *= tl.load(cos + angles, real & paired, other=1.0)
        x += tl.where(is_first, -partner, partner) * tl.load(sin + angles, real & paired, other=0.0)
    return x


@triton.jit(do_not_specialize=["row_count", "table_width"])
def _rotate_and_write(
    output: tl.tensor,
    row_count: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    query_weight: tl.tensor,
    query_epsilon: tl.tensor,
    key_weight: tl.tensor,
    key_epsilon: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Heads are numbered through all rows. There are fewer of keys, so the later programs have none."""
    numbers = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = tl.arange(0, HEAD_TILE)[None, :]
    rows = numbers // HEADS
    queries = _rotated(
        query + rows * query_stride + numbers % HEADS * HEAD, rows, rows < row_count,
        query_weight, query_epsilon, cos, sin, angle_stride, HEAD, HEAD_TILE, PAIRS, INTERLEAVED,
    )  # fmt: skip
    tl.store(output + numbers * HEAD + columns, queries, (rows < row_count) & (columns < HEAD))
    if tl.program_id(0) * TILE < row_count * KV_HEADS:
        key_rows, start = numbers // KV_HEADS, numbers % KV_HEADS * HEAD
        slots, real = slots_of_rows(key_rows, row_count, lengths, owners, tables, table_width)
        rotated = _rotated(
            key + key_rows * key_stride + start, key_rows, real,
            key_weight, key_epsilon, cos, sin, angle_stride, HEAD, HEAD_TILE, PAIRS, INTERLEAVED,
        )  # fmt: skip
        target, mask = slots * (KV_HEADS * HEAD) + start + columns, real & (columns < HEAD)
        tl.store(keys + target, rotated, mask)
        tl.store(values + target, tl.load(value + key_rows * value_stride + start + columns, mask), mask)


def rotate_and_write(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, pages: Pages, rotation: Rotation
) -> Tensor:
    """Store the rotated keys and the values, and return the rotated queries.

    The three inputs are [rows, heads, head size], and may be column ranges of one product.
    """
    (rows, heads, head), output = query.shape, query.new_empty(query.shape)
    cos, sin = (part.contiguous() for part in rotation.angles) if rotation.angles else (None, None)
    head_tile = triton.next_power_of_2(head)
    tile = max(1, _TILE_VALUES // head_tile)
    launching.launch(
        _rotate_and_write,
        (triton.cdiv(rows * heads, tile),),
        *(output, rows, query, key, value, query.stride(0), key.stride(0), value.stride(0)),
        *(*norm_arguments(rotation.query_norm), *norm_arguments(rotation.key_norm)),
        *(cos, sin, 0 if cos is None else cos.shape[1], keys, values, *pages.arguments()),
        HEADS=heads,
        KV_HEADS=key.shape[1],
        HEAD=head,
        HEAD_TILE=head_tile,
        PAIRS=rotation.pairs,
        INTERLEAVED=rotation.interleaved,
        TILE=tile,
    )
    return output
