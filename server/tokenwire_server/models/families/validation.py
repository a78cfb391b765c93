"""Checks a spec against the model's tensors. The kernels trust its sizes, so none may be wrong."""

from operator import attrgetter
from typing import Any

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.quantization import linear_shape
from tokenwire_server.models.spec import (
    Attention,
    Convolution,
    Embedding,
    ModelSpec,
    Norm,
    Recurrence,
    Vector,
)


def check_describes(spec: ModelSpec, model: Any, decoder_path: str) -> None:
    """Raise unless the spec has every weight of the decoder, each at its real size."""
    parts = spec.linears_by_path()
    for path, linears in parts.items():
        module = model.get_submodule(path)
        if not (shape := linear_shape(module)):
            raise UnsupportedError(f"it has no {type(module).__name__} layer")
        _check_shape(path, shape, (sum(linear.outputs for linear in linears), linears[0].inputs))
    for embedding in spec.all(Embedding):
        module = model.get_submodule(embedding.path)
        if type(module).__module__.partition(".")[0] not in ("torch", "transformers"):
            raise UnsupportedError(f"it has no {type(module).__name__} layer")
        _check_shape(embedding.path, module.weight.shape, (spec.head.outputs, embedding.width))
    for norm in spec.all(Norm):
        if norm.path:
            _check_shape(norm.path, model.get_submodule(norm.path).weight.shape, (norm.groups * norm.size,))
    for vector in spec.all(Vector):
        _check_shape(vector.path, attrgetter(vector.path)(model).shape, (vector.size,))
    for convolution in spec.all(Convolution):
        weight = model.get_submodule(convolution.path).weight
        _check_shape(convolution.path, weight.shape, (convolution.channels, 1, convolution.taps))
    for mixer in spec.all(Recurrence):
        if mixer.heads % mixer.key_heads:
            raise UnsupportedError(f"it cannot group {mixer.heads} heads over {mixer.key_heads} key heads")
    for attention in spec.all(Attention):
        _check_attention(attention)
    for placeholder, token_id in spec.token_aliases.items():
        if token_id not in range(spec.head.outputs):
            raise UnsupportedError(f"token {placeholder} stands for {token_id}, which is no token")

    modules = [*parts, *(convolution.path for convolution in spec.all(Convolution))]
    used = {f"{path}.{name}" for path in modules for name in ("weight", "bias")}
    used |= {vector.path for vector in spec.all(Vector)}
    used |= {f"{embedding.path}.weight" for embedding in spec.all(Embedding)}
    used |= {f"{norm.path}.weight" for norm in spec.all(Norm)}
    for name, _ in model.get_submodule(decoder_path).named_parameters(decoder_path):
        if name not in used:
            raise UnsupportedError(f"it has no use for the tensor {name}")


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
