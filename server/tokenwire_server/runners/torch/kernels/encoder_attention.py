"""An encoder's attention over packed rows: each token sees all tokens of its own input, and no others."""

import triton
import triton.language as tl
from torch import Tensor

from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.online_softmax import nothing


@triton.jit
def _packed_attention(
    qkv: tl.tensor,
    output: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    relative_bias: tl.tensor,
    REACH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program has one tile of one input's queries, for one head."""
    first, head, length = tl.program_id(1) * TILE, tl.program_id(2), tl.load(lengths + tl.program_id(0))
    if first >= length:
        return
    start, width = tl.load(starts + tl.program_id(0)).to(tl.int64), HEADS * HEAD
    rows, columns = first + tl.arange(0, TILE)[:, None], tl.arange(0, HEAD_TILE)[None, :]
    own, is_query = qkv + start * 3 * width + head * HEAD + columns, (rows < length) & (columns < HEAD)
    queries = tl.load(own + rows * 3 * width, is_query, other=0.0)
    acc, row_max, row_sum = nothing(TILE, HEAD_TILE)
    for at in range(0, length, TILE):
        positions = at + tl.arange(0, TILE)
        places, is_key = (
            own + positions[:, None] * 3 * width,
            (positions[:, None] < length) & (columns < HEAD),
        )
        keys = tl.load(places + width, is_key, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * HEAD**-0.5
        is_seen = positions[None, :] < length
        if relative_bias is not None:
            middle = relative_bias + head * (2 * REACH + 1) + REACH
            scores += tl.load(middle + (positions[None, :] - rows), is_seen & (rows < length), other=0.0)
        scores = tl.where(is_seen, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
        values = tl.load(places + 2 * width, is_key, other=0.0)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
        row_sum, row_max = row_sum * rescale + tl.sum(weights, 1), new_max
    result = (acc / row_sum[:, None]).to(output.dtype.element_ty)
    tl.store(output + (start + rows) * width + head * HEAD + columns, result, is_query)


def packed_attention(
    qkv: Tensor, spans: Tensor, heads: int, relative_bias: Tensor | None, longest: int
) -> Tensor:
    """As `plain_attention`, for inputs of up to `longest` tokens. Rows outside the spans are not written."""
    output = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    head, tile = output.shape[1] // heads, 128 // qkv.element_size()
    launching.launch(
        _packed_attention,
        (spans.shape[1], triton.cdiv(min(longest, len(qkv)), tile), heads),
        qkv,
        output,
        spans[0],
        spans[1],
        relative_bias,
        REACH=0 if relative_bias is None else relative_bias.shape[1] // 2,
        HEADS=heads,
        HEAD=head,
        HEAD_TILE=max(16, triton.next_power_of_2(head)),
        TILE=tile,
        num_stages=2,
    )
    return output
