"""The kernel self-test: compares each kernel with plain torch, on random tensors of a model's shapes.

In bfloat16, a model's logits can hide a dropped range of keys or one layer's adapter. A kernel's own output
cannot, and a context longer than the window costs little here.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, Span, blocks_for
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.models.spec import Activation, ClampedSwiglu
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.cache import KVLayer
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.kernels.context import KernelContext
from tokenwire_server.runners.torch.kernels.linear.experts import MANY_ROWS
from tokenwire_server.runners.torch.kernels.tolerance import check_close, random_tensors
from tokenwire_server.runners.torch.operations import Residual, RmsNorm, Rotation, Routing, Scoring

_LONGEST = 4500  # past the usual window, and enough for every split
_CHUNK, _DRAFT_ROWS = 20, 5
_EXPERTS, _TOP_K = 3, 2
_SCORE_SPREAD = 2.0  # so that some keys matter far more than others
# Each span's start and length. The spans cross a tile of rows, and some are shorter than a convolution.
_RECURRENT_SPANS = ((0, 1), (9, 1), (0, 2), (9, 18))


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head: int
    value: int
    scoring: Scoring
    dtype: torch.dtype
    device: torch.device


class SelfTest(KernelContext):
    """A forward context that tests each kernel the first time that it is launched in a new form."""

    def __init__(self, layer_numbers: dict[str, int], context_tokens: int) -> None:
        super().__init__(Batch.of([Span([0] * 3, 0, [0], 3)]), layer_numbers)
        self.adapted_paths = layer_numbers
        self._longest = min(context_tokens, _LONGEST)
        self._tested: set[Hashable] = set()

    def _once(self, test: Callable[..., None], *arguments: object) -> None:
        if (form := (test, _form(arguments))) not in self._tested:
            self._tested.add(form)
            test(*arguments)

    def attend(self, query: Tensor, cache: KVLayer, scoring: Scoring) -> Tensor:
        output = super().attend(query, cache, scoring)  # first, since it refuses what the kernels cannot run
        self._once(check_attention, _shape_of(query, cache, scoring), self._longest)
        return output

    def rotate_and_store(
        self, query: Tensor, new: KVLayer | None, cache: KVLayer, window: int | None, rotation: Rotation
    ) -> Tensor:
        self._once(check_rotation, query, new, rotation)
        return super().rotate_and_store(query, new, cache, window, rotation)

    def adapt(
        self,
        outputs: Mapping[str, Tensor],
        inputs: Tensor,
        is_head: bool = False,
        experts: Tensor | None = None,
    ) -> None:
        for y in outputs.values():
            self._once(check_adapters, inputs.shape[-1], y.shape[-1], y.dtype, y.device, experts is not None)

    def norm(self, norm: RmsNorm | None, x: Tensor) -> Tensor:
        self._once(_check_rows, "norm", norm, x)
        return super().norm(norm, x)

    def add_and_norm(self, residual: Residual, hidden: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        self._once(_check_rows, "add_and_norm", residual, hidden, branch)
        return super().add_and_norm(residual, hidden, branch)

    def activate(self, activation: Activation | ClampedSwiglu, gate: Tensor, up: Tensor | None) -> Tensor:
        self._once(_check_rows, "activate", activation, gate, up)
        return super().activate(activation, gate, up)

    def grouped_linear(self, x: Tensor, stack: Tensor | Fp8, routing: Routing) -> Tensor:
        self._once(_check_experts, stack, x.dtype)
        return super().grouped_linear(x, stack, routing)

    def convolve(self, weights: Tensor, bias: Tensor, slots: Tensor, x: Tensor) -> Tensor:
        self._once(check_convolution, slots.shape[1:], slots.device)
        return super().convolve(weights, bias, slots, x)

    def scan(self, delta_rule: bool, slots: Tensor, *inputs: Tensor) -> Tensor:
        self._once(check_recurrence, slots.shape[1:], delta_rule, slots.device)
        return super().scan(delta_rule, slots, *inputs)


def _form(value: object) -> Hashable:
    """What decides which compiled kernel an argument gets: all but the values of its tensors."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, tuple):
        return tuple(map(_form, value))
    if isinstance(value, Residual):  # Gemma 4 has another stream scale in each layer
        return _form((value.branch_norm, value.next_norm))
    if isinstance(value, AttentionShape | Scoring | RmsNorm | Rotation | Fp8):
        return _form(tuple(vars(value).values()))
    return value


def _shape_of(query: Tensor, cache: KVLayer, scoring: Scoring) -> AttentionShape:
    (_, kv_heads, head), value = cache[0].shape, cache[1].shape[2]
    return AttentionShape(query.shape[1], kv_heads, head, value, scoring, query.dtype, query.device)


def _contexts(batch: Batch) -> tuple[KernelContext, ForwardContext]:
    return KernelContext(batch, {"layer": 0}), ForwardContext(batch)


def _random_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Random values in the same strides. The model's own values could be too small to show a fault."""
    random = random_tensors(tensors[0].device, tensors[0].dtype)
    return [
        (2 * random(len(t) * max(t.stride(0), t[0].numel()))).as_strided(t.shape, t.stride()) for t in tensors
    ]


def random_step(
    shape: AttentionShape, spans: Sequence[tuple[int, int]]
) -> tuple[Batch, list[Tensor], KVLayer]:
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


def widened(cache: KVLayer) -> KVLayer:
    """A copy in float32, for the reference."""
    return cache[0].to(torch.float32, copy=True), cache[1].to(torch.float32, copy=True)


def check_attention(shape: AttentionShape, longest: int) -> None:
    chunk, draft = min(_CHUNK, longest), min(_DRAFT_ROWS, longest)
    spans = [(0, 1), (min(2, longest - 1), 1), (longest - 1, 1), (0, chunk), (longest - chunk, chunk)]
    _check_spans(shape, spans, decodes_all=False)
    _check_spans(shape, [(longest - draft, draft)], decodes_all=True)


def _check_spans(shape: AttentionShape, spans: Sequence[tuple[int, int]], decodes_all: bool) -> None:
    batch, (query, key, value), cache = random_step(shape, spans)
    (kernels, plain), plain_cache = _contexts(batch), widened(cache)
    kernels.decodes_all = decodes_all
    kernels.store(key, value, cache, shape.scoring.window)
    plain.store(key.float(), value.float(), plain_cache, shape.scoring.window)
    expected = plain.attend(query.float(), plain_cache, shape.scoring)
    check_close("attention", kernels.attend(query, cache, shape.scoring), expected)


def check_rotation(query: Tensor, new: KVLayer | None, rotation: Rotation) -> None:
    """The rope kernel's queries, and the cache that it leaves, for a step that crosses a block's edge."""
    query, *parts = _random_like([query, *(new or ())])
    (rows, _, head), random = query.shape, random_tensors(query.device)
    if rotation.angles:
        angles = random(*rotation.angles[0].shape)
        rotation = replace(rotation, angles=(angles.cos(), angles.sin()))
    if rotation.query_scales is not None:
        rotation = replace(rotation, query_scales=1 + random(rows).abs())
    kernels, plain = _contexts(Batch.of([Span([0] * rows, BLOCK_TOKENS - 1, [1, 0], 0)]))
    keys, values = query.new_zeros(2, 2 * BLOCK_TOKENS, parts[0].shape[1] if parts else 1, head)
    plain_cache, new = widened((keys, values)), (parts[0], parts[1]) if parts else None
    expected = plain.rotate_and_store(query.float(), new and widened(new), plain_cache, None, rotation)
    check_close("rope", kernels.rotate_and_store(query, new, (keys, values), None, rotation), expected)
    check_close("rope", torch.cat([keys, values]), torch.cat(plain_cache))


def check_adapters(
    inputs: int, outputs: int, dtype: torch.dtype, device: torch.device, is_stack: bool
) -> None:
    random, stack = random_tensors(device), [_EXPERTS] if is_stack else []

    def adapter(rank: int, *gain_and_shift: Tensor) -> PlacedAdapter:
        down, up = random(*stack, rank, inputs) / inputs**0.5, random(*stack, outputs, rank) / rank**0.5
        return PlacedAdapter({"layer": LowRank(down, up, *(() if stack else gain_and_shift))})

    adapters = [adapter(3), None, adapter(20, random(outputs), random(outputs))]
    batch = Batch.of([Span([0] * n, 0, [0], 0, a) for n, a in zip((1, 1, _CHUNK), adapters, strict=True)])
    rows = [_TOP_K, len(batch.token_ids)] if is_stack else [len(batch.token_ids)]
    experts = random(*rows, _EXPERTS).argmax(dim=-1) if is_stack else None
    x, actual = (random(*rows, n).to(dtype) for n in (inputs, outputs))
    expected = actual.to(torch.float32, copy=True)
    for context, y in zip(_contexts(batch), (actual, expected), strict=True):
        context.adapt({"layer": y}, x, experts=experts)
    check_close("adapter", actual, expected)


def _check_rows(operation: str, settings: object, *tensors: Tensor | None) -> None:
    """Test the kernel of a row-wise operation against plain torch."""
    rows = _random_like([tensor for tensor in tensors if tensor is not None])
    absent = [None] * (len(tensors) - len(rows))
    kernels, plain = (getattr(context, operation) for context in _contexts(Batch.of([Span([0], 0, [0], 0)])))
    results = kernels(settings, *rows, *absent), plain(settings, *(each.float() for each in rows), *absent)
    check_close(operation, *(torch.cat(each) if isinstance(each, tuple) else each for each in results))


def _check_experts(stack: Tensor | Fp8, dtype: torch.dtype) -> None:
    """Test the experts' kernel with both tile sizes, on the last experts, whose offsets are largest."""
    stack = stack[-_EXPERTS:]
    matrices = stack.codes if isinstance(stack, Fp8) else stack
    (experts, _, inputs), random = matrices.shape, random_tensors(matrices.device, dtype)
    kernels, plain = _contexts(Batch.of([Span([0], 0, [0], 0)]))
    for count in (2, _EXPERTS * MANY_ROWS + 1):
        x, routing = random(count, inputs), Routing.of(random(count, experts).argmax(dim=1), experts)
        expected = plain.grouped_linear(x.float(), stack, routing)
        check_close("expert", kernels.grouped_linear(x, stack, routing), expected)


def check_convolution(history_shape: Sequence[int], device: torch.device) -> None:
    (kept, channels), random = history_shape, random_tensors(device)
    weights, bias = random(kept + 1, channels), random(channels)
    x = random(sum(length for _, length in _RECURRENT_SPANS), channels)
    _check_states(
        "convolution", history_shape, device, lambda way, slots: way.convolve(weights, bias, slots, x)
    )


def check_recurrence(state_shape: Sequence[int], delta_rule: bool, device: torch.device) -> None:
    heads, key, value = state_shape
    random = partial(random_tensors(device), sum(length for _, length in _RECURRENT_SPANS), heads)
    queries, keys = (normalize(random(key), dim=-1) for _ in range(2))
    inputs = (random(value), queries, keys, -random(1).abs() / 4, random(1).sigmoid())
    _check_states("recurrence", state_shape, device, lambda way, slots: way.scan(delta_rule, slots, *inputs))


def _check_states(
    name: str, shape: Sequence[int], device: torch.device, run: Callable[[ForwardContext, Tensor], Tensor]
) -> None:
    spans = [
        Span([0] * length, start, [0, 0], 0, state_slots=(2 * index, 2 * index + 1))
        for index, (start, length) in enumerate(_RECURRENT_SPANS)
    ]
    (kernels, plain), slots = _contexts(Batch.of(spans)), random_tensors(device)(2 * len(spans), *shape)
    plain_slots = slots.clone()
    check_close(name, run(kernels, slots), run(plain, plain_slots))
    check_close(name, slots.flatten(1), plain_slots.flatten(1))
