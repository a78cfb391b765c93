"""Calls that launch each kernel at the shapes of real models. Nothing reads their tensors' values."""

from functools import partial

import torch

from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.runners.torch.operations import Routing
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.models.spec import Activation
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.operations import Scoring
from tokenwire_server.runners.torch.kernels import activation, recurrence, rope
from tokenwire_server.runners.torch.kernels.linear import experts
from tokenwire_server.runners.torch.kernels.linear.four_bit import FourBit, repack
from tokenwire_server.runners.torch.kernels.linear.product import Product
from tokenwire_server.runners.torch.kernels.residual import Residual, RmsNorm
from tokenwire_server.runners.torch.kernels.step import KernelStep

ROWS = 3


def step_of(adapter=None):
    return KernelStep(Batch.of([Span([0], 0, [0], 1, adapter), Span([0, 0], 0, [1], 1)]), {"layer": 0})


def attention(heads, kv_heads, head, dtype, value=None, softcap=None, sinks=False, invariant=False):
    sizes = ((heads, head), (kv_heads, head), (kv_heads, value or head))
    query, *cache = (torch.empty(ROWS, *size, dtype=dtype) for size in sizes)
    scoring = Scoring(0.1, 4096, softcap, torch.empty(heads, dtype=dtype) if sinks else None, invariant)
    step_of().attend(query, *cache, cache, scoring)


def adapters(inputs, outputs, dtype):
    step = step_of(PlacedAdapter({"layer": LowRank(torch.empty(16, inputs), torch.empty(outputs, 16))}))
    step.adapt("layer", False, *(torch.empty(ROWS, width, dtype=dtype) for width in (inputs, outputs)))
    rows = (torch.empty(2, ROWS, width, dtype=dtype) for width in (inputs, outputs))
    step.adapt("layer", False, *rows, torch.zeros(2, ROWS, dtype=torch.long))  # as on a stack of experts


def fused_layer(width, inner, heads, kv_heads, head, dtype, gemma=False, pairs=None):
    def norm(size, wanted=True):
        return RmsNorm(torch.empty(size), 1e-6) if wanted else None

    hidden, gate_up = torch.empty(ROWS, width, dtype=dtype), torch.empty(ROWS, 2 * inner, dtype=dtype)
    Residual(norm(width, gemma), 1, norm(width))(hidden, hidden)
    activation.gated(Activation.GELU_TANH if gemma else Activation.SILU, *gate_up.chunk(2, dim=1))
    parts = torch.empty(ROWS, heads + 2 * kv_heads, head, dtype=dtype).split([heads, kv_heads, kv_heads], 1)
    angles = (torch.empty(ROWS, head, dtype=dtype),) * 2
    rotation = rope.Rotation(norm(head, gemma), norm(head, gemma), pairs or head // 2, bool(pairs), angles)
    rope.rotate_and_write(*parts, *parts[1:], step_of().tables_on(hidden.device).pages, rotation)


def product(outputs, inputs, kind, dtype, rows=None):
    """At those numbers of rows, or else in each tiling."""
    codes = torch.empty(outputs, inputs // 2, dtype=torch.uint8)
    if kind == "dense":
        weight = torch.empty(outputs, inputs, dtype=dtype)
    elif kind == "nf4":
        weight = repack(FourBit(codes, torch.empty(outputs, inputs // 64), values=torch.empty(16)), dtype)
    else:
        scales = torch.empty(outputs, inputs // 32, dtype=torch.bfloat16)
        weight = repack(FourBit(codes, scales, zeros=scales), dtype)
    layer = Product(weight, None)
    for count in rows or layer.tilings:
        layer(torch.empty(count, inputs, dtype=dtype))


def grouped_linear(outputs, inputs, dtype, transposed=False):
    stack = torch.empty(2, outputs, inputs, dtype=dtype)
    for rows in (1, 1024):
        routing = Routing.of(torch.zeros(rows, dtype=torch.long), len(stack))
        x = torch.empty(rows, inputs, dtype=dtype)
        experts.grouped_linear(x, stack.view(2, inputs, outputs).mT if transposed else stack, routing)


def recurrent_mixer(channels, heads, key, value, delta_rule, dtype):
    spans, x = step_of().state_spans(torch.device("cpu")), torch.empty(ROWS, channels, dtype=dtype)
    recurrence.convolve(spans, torch.empty(4, channels), x[0], torch.empty(2, 3, channels), x)
    inputs = (torch.empty(ROWS, heads, size) for size in (value, key, key, 1, 1))
    recurrence.scan(spans, delta_rule, torch.empty(2, heads, key, value), *inputs)


# Each takes the dtype that stands beside it.
LAUNCHERS = {
    "Llama 3.1 8B's attention": (partial(attention, 32, 8, 128), torch.bfloat16),
    "Llama 3.1 8B's invariant attention": (partial(attention, 32, 8, 128, invariant=True), torch.bfloat16),
    "Gemma 2 9B's attention": (partial(attention, 16, 8, 256, softcap=50.0), torch.bfloat16),
    "SmolLM2 135M's attention": (partial(attention, 9, 3, 64), torch.float16),
    "Gemma 2 2B's attention": (partial(attention, 8, 4, 256, softcap=50.0), torch.float32),
    "Gemma 4 31B's wide attention": (partial(attention, 32, 4, 512), torch.bfloat16),
    "gpt-oss's attention": (partial(attention, 64, 8, 64, sinks=True), torch.bfloat16),
    "DeepSeek V3's attention": (partial(attention, 128, 128, 192, value=128), torch.bfloat16),
    "Llama 3.1 8B's adapters": (partial(adapters, 14336, 4096), torch.bfloat16),
    "SmolLM2 135M's adapters": (partial(adapters, 576, 1536), torch.float16),
    "Gemma 2 2B's adapters": (partial(adapters, 2304, 2048), torch.float32),
    "Llama 3.1 8B's layer": (partial(fused_layer, 4096, 14336, 32, 8, 128), torch.bfloat16),
    "Gemma 3 27B's layer": (partial(fused_layer, 5376, 21504, 32, 16, 128, gemma=True), torch.bfloat16),
    "GLM-4 9B's layer": (partial(fused_layer, 4096, 13696, 32, 2, 128, pairs=32), torch.float16),
    "Llama 3.1 8B in nf4": (partial(product, 4096, 14336, "nf4"), torch.bfloat16),
    "Llama 3.1 8B in int4": (partial(product, 6144, 4096, "int4", rows=[1, 64]), torch.bfloat16),
    "SmolLM2 135M in nf4": (partial(product, 960, 576, "nf4", rows=[1]), torch.float16),
    "SmolLM2 135M in int4": (partial(product, 576, 1536, "int4", rows=[1]), torch.float16),
    "SmolLM2 135M in nf4 and float32": (partial(product, 576, 1536, "nf4", rows=[1]), torch.float32),
    "an LM head": (partial(product, 32000, 4096, "dense", rows=[1, 256]), torch.bfloat16),
    "Qwen3 30B's experts": (partial(grouped_linear, 1536, 2048), torch.bfloat16),
    "gpt-oss's experts": (partial(grouped_linear, 5760, 2880, transposed=True), torch.bfloat16),
    "Qwen3.5's gated delta": (partial(recurrent_mixer, 8192, 32, 128, 128, True), torch.float32),
    "Nemotron 3's Mamba 2": (partial(recurrent_mixer, 6144, 64, 128, 64, False), torch.float32),
}
