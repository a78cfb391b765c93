"""The kernel self-test: compares each kernel with plain torch, on random tensors of a model's shapes.

In bfloat16, a model's logits can hide a dropped range of keys or one layer's adapter. A kernel's own output
cannot, and a context longer than the window costs little here.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, Span, blocks_for
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.attention import Layer, Scoring
from tokenwire_server.runners.torch.kernels import rope
from tokenwire_server.runners.torch.kernels.rope import Rotation
from tokenwire_server.runners.torch.kernels.step import KernelStep
from tokenwire_server.runners.torch.kernels.tolerance import check_close, random_tensors
from tokenwire_server.runners.torch.plain import PlainStep

_LONGEST = 4500  # past the usual window, and enough for every split
_CHUNK = 20
_EXPERTS, _TOP_K = 3, 2
_SCORE_SPREAD = 2.0  # so that some keys matter far more than others


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head: int
    value: int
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
        sizes = (query.shape[1], key.shape[1], key.shape[2], value.shape[2])
        self.shapes.add(AttentionShape(*sizes, scoring, key.dtype, key.device))
        return super().attend(query, key, value, cache, scoring)

    def adapt(
        self, path: str, is_head: bool, inputs: Tensor, output: Tensor, experts: Tensor | None = None
    ) -> None:
        is_stack = experts is not None
        self.shapes.add(
            LinearShape(inputs.shape[-1], output.shape[-1], output.dtype, output.device, is_stack)
        )


def self_test(
    shapes: Iterable[AttentionShape | LinearShape], context: int, batch_invariant: bool = False
) -> None:
    """With `batch_invariant`, it tests what that changes, which is attention alone."""
    longest = min(context, _LONGEST)
    chunk = min(_CHUNK, longest)
    for shape in shapes:
        if isinstance(shape, AttentionShape):
            scoring = replace(shape.scoring, batch_invariant=batch_invariant)
            spans = [(0, 1), (min(2, longest - 1), 1), (longest - 1, 1), (0, chunk), (longest - chunk, chunk)]
            check_close("attention", *_attend_both_ways(replace(shape, scoring=scoring), spans))
        elif not batch_invariant:
            check_close("adapter", *_adapt_both_ways(shape))


def random_step(shape: AttentionShape, spans: Sequence[tuple[int, int]]) -> tuple[Batch, list[Tensor], Layer]:
    """A random batch, its queries, keys and values, and a KV cache. A span is (cached tokens, new tokens).

    The blocks are shuffled, and a slot that holds no token holds NaN.
    """
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randperm(sum(blocks_for(sum(span)) for span in spans), generator=generator).tolist()
    cache = torch.full((len(blocks) * BLOCK_TOKENS, shape.kv_heads, shape.head + shape.value), torch.nan)
    made = []
    for cached, new in spans:
        table = [blocks.pop() for _ in range(blocks_for(cached + new))]
        slots = [table[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in range(cached)]
        cache[slots] = torch.randn(cached, *cache.shape[1:], generator=generator)
        made.append(Span([0] * new, cached, table, 0))
    batch = Batch.of(made)
    sizes = ((shape.heads, shape.head), (shape.kv_heads, shape.head), (shape.kv_heads, shape.value))
    rows = [torch.randn(len(batch.token_ids), *size, generator=generator) for size in sizes]
    rows[0] *= _SCORE_SPREAD / (shape.scoring.scale * shape.head**0.5)
    rows += [cache[..., : shape.head], cache[..., shape.head :]]
    *rows, keys, values = (tensor.to(shape.device, shape.dtype).contiguous() for tensor in rows)
    return batch, rows, (keys, values)


def widened(cache: Layer) -> Layer:
    """A copy in float32, for the reference."""
    return cache[0].to(torch.float32, copy=True), cache[1].to(torch.float32, copy=True)


def _attend_both_ways(shape: AttentionShape, spans: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
    batch, (query, key, value), cache = random_step(shape, spans)
    expected = PlainStep(batch).attend(
        query.float(), key.float(), value.float(), widened(cache), shape.scoring
    )
    return KernelStep(batch, {}).attend(query, key, value, cache, shape.scoring), expected


def check_rotation(shape: AttentionShape, rotation: Rotation) -> None:
    """The rope kernel's queries, and the cache that it leaves, on inputs that lie side by side."""
    batch, rows, cache = random_step(shape, [(0, 1), (BLOCK_TOKENS - 1, 3)])
    query, key, value = torch.cat(rows, dim=1).split([part.shape[1] for part in rows], dim=1)
    if rotation.pairs:
        angles = random_tensors(shape.device, shape.dtype)(len(query), 2 * rotation.pairs)
        rotation = replace(rotation, angles=(angles.cos(), angles.sin()))
    plain_query, plain_key, plain_cache = *rotation.plain(query, key), widened(cache)
    PlainStep(batch).attend(plain_query, plain_key, value.float(), plain_cache, shape.scoring)
    pages = KernelStep(batch, {}).tables_on(shape.device).pages
    check_close("rope", rope.rotate_and_write(query, key, value, *cache, pages, rotation), plain_query)
    check_close("rope", torch.cat(cache).nan_to_num(), torch.cat(plain_cache).nan_to_num())


def _adapt_both_ways(shape: LinearShape) -> tuple[Tensor, Tensor]:
    random = random_tensors(shape.device)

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
