"""Checks a spec against its weights. The kernels trust its sizes, so none may be wrong."""

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.spec import (
    Attention,
    Convolution,
    Embedding,
    Linear,
    ModelSpec,
    Norm,
    Recurrence,
    Router,
    Vector,
)
from tokenwire_server.models.weights import Weights


def shapes_of(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    """The shape of the tensor at each of its paths."""
    shapes: dict[str, tuple[int, ...]] = {
        **{table.path: (spec.vocabulary_rows, table.width) for table in spec.all(Embedding)},
        **{norm.path: (norm.groups * norm.size,) for norm in spec.all(Norm) if norm.path},
        **{vector.path: (vector.size,) for vector in spec.all(Vector)},
        **{part.path: (part.channels, 1, part.taps) for part in spec.all(Convolution)},
    }
    for path, parts in spec.linears_by_path().items():
        first, shape = parts[0], (sum(part.outputs for part in parts), parts[0].inputs)
        stacked = (first.experts, *(shape[::-1] if first.transposed else shape))
        shapes[path] = stacked if first.experts else shape
    return shapes


def check_describes(spec: ModelSpec, weights: Weights) -> None:
    """Raise unless the spec has each of the weights, at its real size."""
    shapes, routers = shapes_of(spec), {router.logits.path for router in spec.all(Router)}
    for linear in spec.all(Linear):
        if not (weights.entry(linear.path).is_linear or linear.experts or linear.path in routers):
            raise UnsupportedError(f"{linear.path} is not a linear layer that it knows")
    for path, expected in shapes.items():
        if (found := weights.entry(path).shape) != expected:
            raise UnsupportedError(f"{path} has the shape {[*found]}, and the config implies {[*expected]}")
    _check_sizes(spec)
    biased = [*spec.linears_by_path(), *(convolution.path for convolution in spec.all(Convolution))]
    used = {*map(weights.entry, shapes), *map(weights.bias_entry, biased)}
    for name, entry in weights.entries.items():
        if entry not in used:
            raise UnsupportedError(f"it has no use for the tensor {name}")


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
