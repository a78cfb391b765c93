"""The kernel self-test: compares each kernel with plain torch, on random tensors of a model's shapes.

In bfloat16, a model's logits can hide a dropped range of keys or one layer's adapter. A kernel's own output
cannot, and a context longer than the window costs little here.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, Span, blocks_for
from tokenwire_server.models.adapters.low_rank import LowRank
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.attention import Layer, Scoring
from tokenwire_server.runners.torch.kernels.step import KernelStep
from tokenwire_server.runners.torch.plain import PlainStep

# The largest relative error allowed in any row: a few roundings of the output's dtype.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_LONGEST = 4500  # past the usual window, and enough for every split
_CHUNK = 20
_EXPERTS, _TOP_K = 3, 2
_SCORE_SPREAD = 2.0  # so that some keys matter far more than others


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head: int
    scoring: Scoring
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class LinearShape:
    inputs: int
    outputs: int
    dtype: torch.dtype
    device: torch.device
    is_stack: bool = False


class ShapeRecorder(KernelStep):
    """A step that records the shapes that a forward pass gives the kernels."""

    def __init__(self, batch: Batch, layer_numbers: dict[str, int]) -> None:
        super().__init__(batch, layer_numbers)
        self.shapes: set[AttentionShape | LinearShape] = set()
        self.adapted_paths = layer_numbers

    def attend(self, query: Tensor, key: Tensor, value: Tensor, cache: Layer, scoring: Scoring) -> Tensor:
        self.shapes.add(
            AttentionShape(query.shape[1], key.shape[1], key.shape[2], scoring, key.dtype, key.device)
        )
        return super().attend(query, key, value, cache, scoring)

    def adapt(
        self, path: str, is_head: bool, inputs: Tensor, output: Tensor, experts: Tensor | None = None
    ) -> None:
        is_stack = experts is not None
        self.shapes.add(
            LinearShape(inputs.shape[-1], output.shape[-1], output.dtype, output.device, is_stack)
        )


def self_test(shapes: Iterable[AttentionShape | LinearShape], context: int) -> None:
    longest = min(context, _LONGEST)
    chunk = min(_CHUNK, longest)
    for shape in shapes:
        if isinstance(shape, LinearShape):
            _check("adapter", shape.dtype, *_adapt_both_ways(shape))
        else:
            spans = [(0, 1), (min(2, longest - 1), 1), (longest - 1, 1), (0, chunk), (longest - chunk, chunk)]
            _check("attention", shape.dtype, *_attend_both_ways(shape, spans))


def random_step(
    shape: AttentionShape, spans: Sequence[tuple[int, int]]
) -> tuple[Batch, list[Tensor], Tensor]:
    """A random batch, its queries, keys and values, and a KV cache. A span is (cached tokens, new tokens).

    The blocks are shuffled, and a slot that holds no token holds NaN.
    """
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randperm(sum(blocks_for(sum(span)) for span in spans), generator=generator).tolist()
    cache = torch.full((2, len(blocks) * BLOCK_TOKENS, shape.kv_heads, shape.head), torch.nan)
    made = []
    for cached, new in spans:
        table = [blocks.pop() for _ in range(blocks_for(cached + new))]
        slots = [table[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in range(cached)]
        cache[:, slots] = torch.randn(2, cached, *cache.shape[2:], generator=generator)
        made.append(Span([0] * new, cached, table, 0))
    batch = Batch.of(made)
    heads = (shape.heads, shape.kv_heads, shape.kv_heads)
    rows = [torch.randn(len(batch.token_ids), count, shape.head, generator=generator) for count in heads]
    rows[0] *= _SCORE_SPREAD / (shape.scoring.scale * shape.head**0.5)
    return (
        batch,
        [tensor.to(shape.device, shape.dtype) for tensor in rows],
        cache.to(shape.device, shape.dtype),
    )


def _attend_both_ways(shape: AttentionShape, spans: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    batch, (query, key, value), cache = random_step(shape, spans)
    wide = cache.to(torch.float32, copy=True)
    return (
        KernelStep(batch, {}).attend(query, key, value, (cache[0], cache[1]), shape.scoring),
        PlainStep(batch).attend(query.float(), key.float(), value.float(), (wide[0], wide[1]), shape.scoring),
    )


def _adapt_both_ways(shape: LinearShape) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(*size, generator=generator).to(shape.device)

    def adapter(rank: int, *gain_and_shift: Tensor) -> PlacedAdapter:
        stack = [_EXPERTS] * shape.is_stack
        down = random(*stack, rank, shape.inputs) / shape.inputs**0.5
        up = random(*stack, shape.outputs, rank) / rank**0.5
        return PlacedAdapter({"layer": LowRank(down, up, *(() if stack else gain_and_shift))})

    adapters = [adapter(3), None, adapter(20, random(shape.outputs), random(shape.outputs))]
    batch = Batch.of([Span([0] * n, 0, [0], 0, a) for n, a in zip((1, 1, _CHUNK), adapters, strict=True)])
    rows = [_TOP_K] * shape.is_stack + [len(batch.token_ids)]
    experts = random(*rows, _EXPERTS).argmax(dim=-1) if shape.is_stack else None
    x, actual = (random(*rows, n).to(shape.dtype) for n in (shape.inputs, shape.outputs))
    expected = actual.to(torch.float32, copy=True)
    KernelStep(batch, {"layer": 0}).adapt("layer", False, x, actual, experts)
    PlainStep(batch).adapt("layer", False, x, expected, experts)
    return actual, expected


def _check(name: str, dtype: torch.dtype, actual: Tensor, expected: Tensor) -> None:
    error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= _TOLERANCES[dtype]:  # NaN fails too
        raise UnsupportedError(
            f"the {name} kernels differ from plain torch by {error:.3g}, and {_TOLERANCES[dtype]} is allowed"
        )
