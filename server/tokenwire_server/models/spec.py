"""ModelSpec: a decoder as plain data, layer by layer. Both runners compute exactly this.

A spec names tensors by their paths in the model's Weights, and holds none. It knows no family: see families/.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, TypeVar

_Part = TypeVar("_Part")


class Activation(Enum):
    SILU = 0
    GELU_TANH = 1
    RELU_SQUARED = 2
    SIGMOID = 3


@dataclass(frozen=True)
class Linear:
    """A linear layer, or some outputs of a fused one."""

    path: str
    inputs: int
    outputs: int
    first_output: int = 0
    # For a part that takes turns with others: the first output and the length of each of its runs, which
    # repeat every `period` outputs. Its outputs are all repeats of the first run, then those of the next.
    runs: tuple[tuple[int, int], ...] = ()
    period: int = 0
    experts: int = 0  # if set, the path is that of a tensor that stacks this many experts' weights
    transposed: bool = False  # each expert's weights are [inputs, outputs]

    def rows(self) -> slice | list[int]:
        """The rows of its module's weight that it has."""
        if not self.runs:
            return slice(self.first_output, self.first_output + self.outputs)
        starts = range(0, self.outputs // sum(length for _, length in self.runs) * self.period, self.period)
        return [at + first + row for first, length in self.runs for at in starts for row in range(length)]

    def interleaved(self, period: int, *runs: tuple[int, int]) -> "Linear":
        return replace(self, first_output=runs[0][0], runs=runs, period=period)


@dataclass(frozen=True)
class Vector:
    """A tensor of one dimension."""

    path: str
    size: int


@dataclass(frozen=True)
class Norm:
    """RMS norm of each group of `size` values, times (weight + offset) * scale."""

    path: str | None  # of its module or its weight; None if it has no weight
    size: int
    epsilon: float
    offset: float = 0
    groups: int = 1  # how many groups have weights of their own
    scale: float = 1
    ranks: int = 1  # in a shard, how many neighbouring ranks each have `size` values of one group


@dataclass(frozen=True)
class Rope:
    """Rotary embedding. A head's first values form a pair for each frequency, and the rest pass through."""

    frequencies: tuple[float, ...]
    scale: float = 1
    interleaved: bool = False  # pairs are neighbours; otherwise they lie half the rotated width apart
    # LongRoPE: a sequence of more than `switch` tokens has these frequencies at all of its positions.
    long_frequencies: tuple[float, ...] = ()
    switch: int | None = None


@dataclass(frozen=True)
class KeysAndValues:
    """What an attention layer stores in the KV cache."""

    heads: int
    key: Linear
    value: Linear | None  # None: the keys, before their norm and rope
    key_norm: Norm | None = None
    value_norm: Norm | None = None


@dataclass(frozen=True)
class Attention:
    """Causal grouped-query attention."""

    heads: int
    head_size: int
    query: Linear
    kv: KeysAndValues  # layers with an equal one share it, and the first of them computes it
    output: Linear
    scale: float
    rope: Rope | None
    window: int | None = None
    softcap: float | None = None
    sinks: Vector | None = None  # for each head, a score that takes part in the softmax and has no value
    query_norm: Norm | None = None
    gate: Linear | None = None  # its sigmoid multiplies each value or each head of the result
    # Queries are multiplied by 1 + growth * ln(1 + position // period).
    query_growth: float = 0
    query_growth_period: int = 1


@dataclass(frozen=True)
class Convolution:
    """A causal convolution along the sequence, of each channel alone."""

    path: str
    channels: int
    taps: int


@dataclass(frozen=True)
class ShortConvolution:
    """LFM's mixer: output(output_gate(x) * convolution(input_gate(x) * input(x)))"""

    input: Linear
    input_gate: Linear
    output_gate: Linear
    convolution: Convolution
    output: Linear


@dataclass(frozen=True)
class Recurrence:
    """What gated delta layers and Mamba 2 share: for each head, a decaying matrix of keys by values.

    `mixed` is convolved and goes through SiLU to give queries, keys and values. The state decays by
    exp(-exp(log_rate) * softplus(step(x) + step_bias)) for each token. SiLU of `gate` multiplies the result.
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    mixed: Linear
    convolution: Convolution
    step: Linear
    step_bias: Vector
    log_rate: Vector
    gate: Linear
    norm: Norm
    output: Linear


@dataclass(frozen=True)
class GatedDelta(Recurrence):
    """Gated DeltaNet. `mixed` holds queries, keys and values, in that order. The norm precedes the gate."""

    beta: Linear


@dataclass(frozen=True)
class Mamba2(Recurrence):
    """`mixed` holds values (x), keys (B) and queries (C), in that order. The norm follows the gate."""

    skip: Vector  # D


Mixer = Attention | ShortConvolution | GatedDelta | Mamba2


@dataclass(frozen=True)
class LayerInput:
    """One layer's slice of the LayerInputs."""

    index: int


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's (up + 1) * gate * sigmoid(alpha * gate), with both held to `limit`."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x))"""

    gate: Linear
    up: Linear | LayerInput | None
    down: Linear
    activation: Activation | ClampedSwiglu


@dataclass(frozen=True)
class Router:
    """Chooses `top_k` experts for each token, and weighs them by the softmax or the sigmoid of its logits."""

    logits: Linear
    top_k: int
    normalize: bool = True  # the chosen weights sum to 1, before the scales
    sigmoid: bool = False
    scale: float = 1
    expert_scales: Vector | None = None
    bias: Vector | None = None  # counts for the choice, and not for the weights
    # The choice is among the `top_groups` groups whose two best experts score the most.
    groups: int = 1
    top_groups: int = 1
    norm: Norm | None = None  # of the residual stream, in place of the sublayer's


@dataclass(frozen=True)
class Experts:
    """routed_norm(the router's mix of `routed`) + shared_norm(shared(x)) * sigmoid(shared_gate(x))"""

    router: Router
    routed: Mlp
    shared: Mlp | None = None
    shared_gate: Linear | None = None
    input_norm: Norm | None = None  # for `routed`, of the residual stream, in place of the sublayer's
    # Only beside a shared expert.
    routed_norm: Norm | None = None
    shared_norm: Norm | None = None


FeedForward = Mlp | Experts


@dataclass(frozen=True)
class Sublayer:
    """hidden += output_norm(operation(input_norm(hidden))) * scale"""

    operation: Mixer | FeedForward
    input_norm: Norm | None
    output_norm: Norm | None = None
    scale: float = 1


@dataclass(frozen=True)
class Layer:
    """Its sublayers in order: most often a mixer, then a feed-forward."""

    sublayers: tuple[Sublayer, ...]
    scale: Vector | None = None  # one number, which multiplies the layer's result


@dataclass(frozen=True)
class Embedding:
    """norm(table[token] * scale)"""

    path: str
    width: int
    scale: float = 1
    norm: Norm | None = None


@dataclass(frozen=True)
class LayerInputs:
    """Per-layer embeddings: (norm(projection(embedded token) * projection_scale) + embedding) * scale.

    Each layer has a slice as wide as the norm.
    """

    embedding: Embedding
    projection: Linear
    projection_scale: float
    norm: Norm
    scale: float


@dataclass(frozen=True)
class HiddenInput:
    """A multi-token head's input: token(token_norm(embedded token)) + hidden(hidden_norm(hidden state)).

    The hidden state is the served model's, after its final norm, of the token before.
    """

    path: str  # of the saved matrix, whose left half is `token` and whose right half is `hidden`
    token_norm: Norm
    token: Linear
    hidden_norm: Norm
    hidden: Linear


@dataclass(frozen=True)
class ModelSpec:
    embedding: Embedding
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear | None  # without one, the model gives its last hidden states
    vocabulary_rows: int  # of the embedding tables
    layer_inputs: LayerInputs | None = None
    logit_scale: float = 1
    logit_softcap: float | None = None  # after the scale
    token_aliases: Mapping[int, int] = field(default_factory=dict)  # tokens that are embedded as others
    hidden_input: HiddenInput | None = None

    @property
    def outputs(self) -> int:
        """The width of a row of its logits, or else of its hidden states."""
        return self.head.outputs if self.head else self.embedding.width

    def with_layers(self, indices: Iterable[int]) -> "ModelSpec":
        return replace(self, layers=tuple(self.layers[index] for index in indices))

    def all(self, kind: type[_Part]) -> list[_Part]:
        """Its distinct parts of one kind, such as Linear."""
        return list(dict.fromkeys(part for part in self._parts if isinstance(part, kind)))

    @cached_property
    def _parts(self) -> list[Any]:
        return list(filter(is_dataclass, _walk(self)))

    def linears_by_path(self) -> dict[str, list[Linear]]:
        """Each linear module's parts, in the order of its outputs. Only a fused one has several."""
        parts: dict[str, list[Linear]] = {}
        for linear in sorted(self.all(Linear), key=lambda linear: linear.first_output):
            parts.setdefault(linear.path, []).append(linear)
        return parts

    def sharing_an_input(self) -> Iterator[list[Linear]]:
        """The sets of linear layers that are applied to the same rows."""
        first_use = {attention.kv: attention for attention in reversed(self.all(Attention))}
        groups: list[tuple[object, ...]] = [(a.query, kv.key, kv.value) for kv, a in first_use.items()]
        groups += [(mlp.gate, mlp.up) for mlp in self.all(Mlp)]
        groups += [(c.input, c.input_gate, c.output_gate) for c in self.all(ShortConvolution)]
        groups += [(r.mixed, r.gate, r.step, getattr(r, "beta", None)) for r in self.all(Recurrence)]
        return ([part for part in group if isinstance(part, Linear)] for group in groups)


def _walk(part: Any) -> Iterator[Any]:
    yield part
    if is_dataclass(part) and not isinstance(part, Rope):
        for member in fields(part):
            yield from _walk(getattr(part, member.name))
    elif isinstance(part, tuple):
        for item in part:
            yield from _walk(item)
