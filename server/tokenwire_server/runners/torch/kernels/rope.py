"""One kernel for all that lies between the QKV product and attention: head norms, rope, the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.runners.torch.cache import KVLayer
from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.pages import Pages, slots_of_rows
from tokenwire_server.runners.torch.kernels.residual import norm_arguments
from tokenwire_server.runners.torch.operations import Rotation

_TILE_VALUES = 1024  # a program takes whole heads, and about this many values


@triton.jit
def _rotated(
    heads: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Load, norm and rotate the heads at these addresses. The first three arguments are [heads, 1]."""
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
        angles = rows * PAIRS + pair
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
    value_weight: tl.tensor,
    value_epsilon: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_scales: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    owners: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    QUERY_HEAD_STRIDE: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Heads are numbered through all rows. KV heads are fewer, so the later programs get only queries."""
    numbers = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = tl.arange(0, HEAD_TILE)[None, :]
    rows = numbers // HEADS
    queries = _rotated(
        query + rows * query_stride + numbers % HEADS * QUERY_HEAD_STRIDE, rows, rows < row_count,
        query_weight, query_epsilon, cos, sin, HEAD, HEAD_TILE, PAIRS, INTERLEAVED,
    )  # fmt: skip
    if query_scales is not None:
        queries *= tl.load(query_scales + rows, rows < row_count, other=0.0)
    tl.store(output + numbers * HEAD + columns, queries, (rows < row_count) & (columns < HEAD))
    if key is not None:  # noqa: SIM102 (Triton drops a branch only on a condition that is wholly constant)
        if tl.program_id(0) * TILE < row_count * KV_HEADS:
            key_rows, start = numbers // KV_HEADS, numbers % KV_HEADS * HEAD
            slots, real = slots_of_rows(key_rows, row_count, lengths, owners, tables, table_width)
            new_keys = _rotated(
                key + key_rows * key_stride + start, key_rows, real,
                key_weight, key_epsilon, cos, sin, HEAD, HEAD_TILE, PAIRS, INTERLEAVED,
            )  # fmt: skip
            new_values = _rotated(
                value + key_rows * value_stride + start, key_rows, real,
                value_weight, value_epsilon, None, None, HEAD, HEAD_TILE, PAIRS, INTERLEAVED,
            )  # fmt: skip
            target, mask = slots * (KV_HEADS * HEAD) + start + columns, real & (columns < HEAD)
            tl.store(keys + target, new_keys, mask)
            tl.store(values + target, new_values, mask)


def rotate_and_store(
    query: Tensor, new: KVLayer | None, cache: KVLayer, pages: Pages, rotation: Rotation
) -> Tensor:
    """The inputs are [rows, heads, head size], and may be views into one product."""
    (rows, heads, head), output = query.shape, query.new_empty(query.shape)
    key, value = new or (None, None)
    cos, sin = (part.contiguous() for part in rotation.angles) if rotation.angles else (None, None)
    norms = (rotation.query_norm, rotation.key_norm, rotation.value_norm)
    head_tile = triton.next_power_of_2(head)
    tile = max(1, _TILE_VALUES // head_tile)
    launching.launch(
        _rotate_and_write,
        (triton.cdiv(rows * heads, tile),),
        *(output, rows, query, key, value, *(part.stride(0) for part in (query, *(new or (query, query))))),
        *(argument for norm in norms for argument in norm_arguments(norm)),
        *(cos, sin, rotation.query_scales, *(cache if new else (None, None)), *pages.arguments()),
        HEADS=heads,
        KV_HEADS=cache[0].shape[1],
        QUERY_HEAD_STRIDE=query.stride(1),
        HEAD=head,
        HEAD_TILE=head_tile,
        PAIRS=0 if cos is None else cos.shape[1],
        INTERLEAVED=rotation.interleaved,
        TILE=tile,
        maxnreg=launching.ALL_REGISTERS,
    )
    return output
