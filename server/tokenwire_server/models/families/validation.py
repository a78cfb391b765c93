"""Checks a spec against the model's tensors. The kernels trust its sizes, so none may be wrong."""

import math
from typing import Any

import torch

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.hf.quantized.bnb_layers import linear_shape
from tokenwire_server.models.spec import (
    Attention,
    Convolution,
    Embedding,
    Linear,
    Mamba2,
    ModelSpec,
    Norm,
    Recurrence,
    Router,
    Vector,
)
from tokenwire_server.models.tensors import FLOAT_TYPES, bias_at, holder_at, weight_at
from tokenwire_server.models.weights.mxfp4 import Mxfp4Stack


def check_describes(spec: ModelSpec, model: Any, decoder_path: str) -> None:
    """Raise unless the spec has every weight of the decoder, each at its real size."""
    parts = spec.linears_by_path()
    routers = {router.logits.path for router in spec.all(Router)}
    for path, linears in parts.items():
        _check_linear(model, linears, is_router=path in routers)
    for embedding in spec.all(Embedding):
        module = holder_at(model, embedding.path)
        if type(module).__module__.partition(".")[0] not in ("torch", "transformers"):
            raise UnsupportedError(f"it has no {type(module).__name__} layer")
    shapes: dict[str, tuple[int, ...]] = {
        **{table.path: (spec.vocabulary_rows, table.width) for table in spec.all(Embedding)},
        **{norm.path: (norm.groups * norm.size,) for norm in spec.all(Norm) if norm.path},
        **{vector.path: (vector.size,) for vector in spec.all(Vector)},
        **{part.path: (part.channels, 1, part.taps) for part in spec.all(Convolution)},
    }
    for path, shape in shapes.items():
        _check_shape(path, weight_at(model, path).shape, shape)
    _check_sizes(spec)
    for mixer in spec.all(Mamba2):
        _check_unlimited_steps(holder_at(model, mixer.convolution.path.rpartition(".")[0]))

    biased = [*parts, *(convolution.path for convolution in spec.all(Convolution))]
    used = {id(weight_at(model, path)) for path in (*parts, *shapes)} | {
        id(bias_at(model, p)) for p in biased
    }
    for name, parameter in model.get_submodule(decoder_path).named_parameters(decoder_path):
        if id(parameter) not in used:
            raise UnsupportedError(f"it has no use for the tensor {name}")


def _check_linear(model: Any, parts: list[Linear], is_router: bool) -> None:
    first = parts[0]
    holder, expected = holder_at(model, first.path), (sum(part.outputs for part in parts), first.inputs)
    if shape := linear_shape(holder):
        return _check_shape(first.path, shape, expected)
    weight: Any = weight_at(model, first.path) if first.experts or is_router else None
    # A quantizer that we do not know leaves a tensor of another class or type.
    if type(weight) not in (torch.nn.Parameter, Mxfp4Stack) or weight.dtype not in FLOAT_TYPES:
        raise UnsupportedError(f"it has no {type(holder).__name__} layer, as at {first.path}")
    stacked = (first.experts, *(expected[::-1] if first.transposed else expected))
    return _check_shape(first.path, weight.shape, stacked if first.experts else expected)


def _check_unlimited_steps(mixer: Any) -> None:
    """transformers limits a prompt's time steps and not a reply's, so no one answer would be right.

    The limit is read from the module, as older versions make Nemotron-H's from `time_step_min`.
    """
    if (limit := tuple(mixer.time_step_limit or (0, math.inf))) != (0, math.inf):
        raise UnsupportedError(f"it cannot run a model with time_step_limit {limit}")


def _check_sizes(spec: ModelSpec) -> None:
    for linear in spec.all(Linear):
        if not (linear.inputs and linear.outputs):  # the kernels would write no result for it
            raise UnsupportedError(f"it has no layer of width 0, as at {linear.path}")
    for attention in spec.all(Attention):
        _check_attention(attention)
    for mixer in spec.all(Recurrence):
        if mixer.heads % mixer.key_heads:
            raise UnsupportedError(f"it cannot group {mixer.heads} heads over {mixer.key_heads} key heads")
    for router in spec.all(Router):
        size, rest = divmod(router.logits.outputs, router.groups)
        if rest or not 0 < router.top_k <= size * min(router.top_groups, router.groups):
            raise UnsupportedError(f"it cannot choose {router.top_k} of {router.logits.outputs} experts")
    for placeholder, token_id in spec.token_aliases.items():
        if token_id not in range(spec.vocabulary_rows):
            raise UnsupportedError(f"token {placeholder} stands for {token_id}, which is no token")


def _check_shape(path: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if tuple(shape) != expected:
        raise UnsupportedError(f"{path} has the shape {list(shape)}, and the config implies {list(expected)}")


def _check_attention(attention: Attention) -> None:
    heads, size, kv = attention.heads, attention.head_size, attention.kv
    if size % 2 or heads % kv.heads or kv.key.outputs != kv.heads * size:
        raise UnsupportedError(f"it cannot group {heads} heads of size {size} over {kv.heads} KV heads")
    if attention.rope and 2 * len(attention.rope.frequencies) > size:
        raise UnsupportedError(f"the rope is wider than a head of size {size}")
    if attention.window is not None and attention.window < 1:
        raise UnsupportedError(f"it has no window of {attention.window} tokens")
    if attention.query_growth_period < 1:
        raise UnsupportedError(f"queries cannot grow every {attention.query_growth_period} tokens")
