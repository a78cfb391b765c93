"""Calls that launch each kernel at the shapes of real models. Nothing reads their tensors' values."""

from functools import partial

import torch

from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.models.spec import Activation, ClampedSwiglu
from tokenwire_server.models.weights.bnb import Quantized
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.models.weights.int4 import Int4
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.kernels import sampling
from tokenwire_server.runners.torch.kernels.context import KernelContext
from tokenwire_server.runners.torch.kernels.encoder_attention import packed_attention
from tokenwire_server.runners.torch.kernels.linear.product import Product
from tokenwire_server.runners.torch.operations import Residual, RmsNorm, Rotation, Routing, Scoring

ROWS = 3


def context_of(adapter=None):
    return KernelContext(Batch.of([Span([0], 0, [0], 1, adapter), Span([0, 0], 0, [1], 1)]), {"layer": 0})


def rows_of(dtype, *size):
    return torch.empty(ROWS, *size, dtype=dtype)


def norm(size, wanted=True):
    return RmsNorm(torch.empty(size), 1e-6) if wanted else None


def attention(heads, kv_heads, head, dtype, value=None, softcap=None, sinks=False, invariant=False):
    cache = rows_of(dtype, kv_heads, head), rows_of(dtype, kv_heads, value or head)
    scoring = Scoring(0.1, 4096, softcap, torch.empty(heads, dtype=dtype) if sinks else None, invariant)
    context_of().store(*cache, cache, None)
    context_of().attend(rows_of(dtype, heads, head), cache, scoring)


def encoder_attention(heads, head, dtype, biased=False):
    bias = torch.empty(heads, 1029, dtype=dtype) if biased else None
    packed_attention(
        rows_of(dtype, 3 * heads * head), torch.empty(2, 64, dtype=torch.int32), heads, bias, 512
    )


def adapters(inputs, outputs, dtype, stacked=False):
    context = context_of(PlacedAdapter({"layer": LowRank(torch.empty(16, inputs), torch.empty(outputs, 16))}))
    y, x = (torch.empty(*[2] * stacked, ROWS, width, dtype=dtype) for width in (outputs, inputs))
    context.adapt({"layer": y}, x, experts=torch.zeros(2, ROWS, dtype=torch.long) if stacked else None)


def rope(heads, kv_heads, head, dtype, normed="", pairs=None, interleaved=False, gated=False, scaled=False):
    """`normed` has a letter for each of q, k and v that has a norm. Without KV heads, it shares a cache."""
    joined = rows_of(dtype, (1 + gated) * heads + 2 * kv_heads, head)
    query, *new = joined.split([(1 + gated) * heads, kv_heads, kv_heads], dim=1)
    angles = None if pairs == 0 else (rows_of(torch.float32, pairs or head // 2),) * 2
    scales = rows_of(torch.float32) if scaled else None
    rotation = Rotation(*(norm(head, part in normed) for part in "qkv"), interleaved, angles, scales)
    cache = (rows_of(dtype, kv_heads or 1, head),) * 2
    context_of().rotate_and_store(query[:, :: 1 + gated], new if kv_heads else None, cache, None, rotation)


def residual(width, dtype, before=False, after=True):
    hidden = rows_of(dtype, width)
    context_of().add_and_norm(Residual(norm(width, before), 1, 1, norm(width, after)), hidden, hidden)


def norm_alone(width, stride, dtype):
    context_of().norm(norm(width), rows_of(dtype, stride)[:, :width])


def activation(kind, inner, dtype):
    gate, up = rows_of(dtype, 2 * inner).chunk(2, dim=1)
    if isinstance(kind, ClampedSwiglu):
        gate, up = rows_of(dtype, inner, 2).split(1, dim=2)
    context_of().activate(kind, gate, None if kind == Activation.RELU_SQUARED else up)


def sigmoid_gate(groups, width, gate_width, dtype):
    """A gate as wide as its group takes turns with the queries. Any other is one number for the group."""
    gate = rows_of(dtype, groups, 2 * width if gate_width == width else 1)[..., -gate_width:]
    context_of().activate(Activation.SIGMOID, gate.expand(-1, -1, width), rows_of(dtype, groups, width))


def product(outputs, inputs, kind, dtype, rows=None):
    """At those numbers of rows, or else in each tiling."""
    codes = torch.empty(outputs, inputs // 2, dtype=torch.uint8, device="meta")
    floats = partial(codes.new_empty, dtype=torch.float32)
    weight = {
        "dense": floats(outputs, inputs).to(dtype),
        "int8": Quantized(floats(outputs, inputs).char(), floats(outputs, 1)),
        "fp8": Fp8(floats(outputs, inputs).byte(), floats(outputs, inputs // 128), 128),
        "nf4": Quantized(codes, floats(outputs, inputs // 64), floats(16), kind),
        "int4": Int4(codes, *[floats(outputs, inputs // 32).bfloat16()] * 2),
    }[kind]
    layer = Product(weight, None, dtype)
    for count in rows or layer.tilings:
        layer(torch.empty(count, inputs, dtype=dtype))


def grouped_linear(outputs, inputs, dtype, transposed=False, is_fp8=False):
    stack = torch.empty(2, outputs, inputs, dtype=torch.uint8 if is_fp8 else dtype)
    stack = stack.view(2, inputs, outputs).mT if transposed else stack
    stack = Fp8(stack, torch.empty(2, outputs, inputs // 128), 128) if is_fp8 else stack
    for rows in (1, 1024):
        routing = Routing.of(torch.zeros(rows, dtype=torch.long), 2)
        x = torch.empty(rows, inputs, dtype=dtype)
        context_of().grouped_linear(x, stack, routing)


def recurrent_mixer(channels, heads, key, value, delta_rule, dtype):
    x = rows_of(dtype, channels)
    context_of().convolve(torch.empty(4, channels), x[0], torch.empty(2, 3, channels), x)
    inputs = (rows_of(dtype, heads, size) for size in (value, key, key, 1, 1))
    context_of().scan(delta_rule, torch.empty(2, heads, key, value), *inputs)


def draw(columns, size):
    settings, tokens = torch.empty(2, 6, dtype=torch.float64), torch.empty(2, dtype=torch.int64)
    sampling.draw(torch.empty(2, columns), size, settings, tokens, True)


BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# Each takes the dtype that stands beside it.
LAUNCHERS = {
    "Llama 3.1 8B's attention": (partial(attention, 32, 8, 128), BF16),
    "Llama 3.1 8B's invariant attention": (partial(attention, 32, 8, 128, invariant=True), BF16),
    "Gemma 2 9B's attention": (partial(attention, 16, 8, 256, softcap=50.0), BF16),
    "SmolLM2 135M's attention": (partial(attention, 9, 3, 64), F16),
    "Gemma 2 2B's attention": (partial(attention, 8, 4, 256, softcap=50.0), F32),
    "Gemma 4 31B's wide attention": (partial(attention, 32, 4, 512), BF16),
    "gpt-oss's attention": (partial(attention, 64, 8, 64, sinks=True), BF16),
    "DeepSeek V3's attention": (partial(attention, 128, 128, 192, value=128), BF16),
    "MPNet's encoder attention": (partial(encoder_attention, 12, 64, biased=True), BF16),
    "MiniLM's encoder attention": (partial(encoder_attention, 12, 32), F32),
    "Llama 3.1 8B's adapters": (partial(adapters, 14336, 4096), BF16),
    "SmolLM2 135M's adapters": (partial(adapters, 576, 1536), F16),
    "Gemma 2 2B's adapters": (partial(adapters, 2304, 2048), F32),
    "adapters on Qwen3 30B's experts": (partial(adapters, 2048, 1536, stacked=True), BF16),
    "adapters on a shared expert's gate": (partial(adapters, 2048, 1), BF16),
    "Llama 3.1 8B's rope": (partial(rope, 32, 8, 128), BF16),
    "GLM-4 9B's rope": (partial(rope, 32, 2, 128, pairs=32, interleaved=True), F16),
    "Gemma 4 31B's rope and value norm": (partial(rope, 32, 4, 512, normed="qkv"), BF16),
    "Gemma 4 E4B's rope on a shared cache": (partial(rope, 8, 0, 256, normed="q"), BF16),
    "Qwen3.5's rope between gates": (partial(rope, 16, 4, 256, normed="qk", pairs=32, gated=True), BF16),
    "Ministral 3's rope and query scales": (partial(rope, 32, 8, 128, scaled=True), BF16),
    "Nemotron 3's cache write": (partial(rope, 32, 2, 128, pairs=0), BF16),
    "Llama 3.1 8B's residual": (partial(residual, 4096), BF16),
    "Gemma 3 27B's residual": (partial(residual, 5376, before=True), BF16),
    "OLMo 3's residual": (partial(residual, 4096, before=True, after=False), F16),
    "OLMo 3's norm of the queries": (partial(norm_alone, 4096, 12288), BF16),
    "Llama 3.1 8B's activation": (partial(activation, Activation.SILU, 14336), BF16),
    "Gemma 3 27B's activation": (partial(activation, Activation.GELU_TANH, 21504), F16),
    "gpt-oss's activation": (partial(activation, ClampedSwiglu(1.702, 7.0), 2880), BF16),
    "Nemotron 3's activation": (partial(activation, Activation.RELU_SQUARED, 1856), BF16),
    "Qwen3.5's attention gate": (partial(sigmoid_gate, 16, 256, 256), BF16),
    "Qwen3.5's shared expert's gate": (partial(sigmoid_gate, 1, 2048, 1), BF16),
    "Llama 3.1 8B in nf4": (partial(product, 4096, 14336, "nf4"), BF16),
    "Llama 3.1 8B in int4": (partial(product, 6144, 4096, "int4", rows=[1, 64]), BF16),
    "Llama 3.1 8B in int8": (partial(product, 6144, 4096, "int8", rows=[1, 257]), BF16),
    "Qwen3 8B in FP8": (partial(product, 4096, 12288, "fp8"), BF16),
    "Qwen3 30B's experts in FP8": (partial(grouped_linear, 1536, 2048, is_fp8=True), BF16),
    "SmolLM2 135M in nf4": (partial(product, 960, 576, "nf4", rows=[1]), F16),
    "SmolLM2 135M in int4": (partial(product, 576, 1536, "int4", rows=[1]), F16),
    "SmolLM2 135M in nf4 and float32": (partial(product, 576, 1536, "nf4", rows=[1]), F32),
    "an LM head": (partial(product, 32000, 4096, "dense", rows=[1, 256]), BF16),
    "Qwen3 30B's experts": (partial(grouped_linear, 1536, 2048), BF16),
    "gpt-oss's experts": (partial(grouped_linear, 5760, 2880, transposed=True), BF16),
    "Qwen3.5's gated delta": (partial(recurrent_mixer, 8192, 32, 128, 128, True), F32),
    "Nemotron 3's Mamba 2": (partial(recurrent_mixer, 6144, 64, 128, 64, False), F32),
}
# The sampling kernels are slow to compile, so each card gets one model's columns and tokens.
VOCABULARIES = {80: (49155, 49155), 89: (262208, 262145), 90: (128256, 128256)}
