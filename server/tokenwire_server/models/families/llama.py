"""Llama's decoder as a ModelSpec. Every other family is a subclass that states how it differs."""

from dataclasses import replace
from typing import Any

import torch

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.rope import read_rope
from tokenwire_server.models.spec import (
    Activation,
    Attention,
    Embedding,
    FeedForward,
    KeysAndValues,
    Layer,
    Linear,
    Mixer,
    Mlp,
    ModelSpec,
    Norm,
    Rope,
    Sublayer,
    Vector,
)

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "relu2": Activation.RELU_SQUARED,
    "gelu_new": Activation.GELU_TANH,
}


class Llama:
    """Maps a text config to a spec. Methods that take `index` describe that layer."""

    activation_key = "hidden_act"
    attention_name = "self_attn"
    epsilon_key = "rms_norm_eps"
    final_norm_name = "norm"
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    norm_offset = 0
    rope_by_layer_type = False
    # Config keys whose feature the spec cannot express, so that they must be absent or false.
    unsupported: tuple[str, ...] = ()

    def __init__(self, config: Any, decoder_path: str, head_path: str | None, dtype: torch.dtype) -> None:
        self.config, self.dtype = config, dtype
        self.hidden: int = config.hidden_size
        self._decoder_path, self._head_path = decoder_path, head_path
        if features := [key for key in self.unsupported if getattr(config, key, None)]:
            raise UnsupportedError(f"it cannot run a model with {features[0]}")
        if not getattr(config, "is_causal", True):
            raise UnsupportedError("it cannot run attention that is not causal")
        layer_types = getattr(config, "layer_types", None) or ()
        if kinds := set(layer_types) - set(self.layer_types):
            raise UnsupportedError(f"it has no {', '.join(sorted(kinds))} layers")

    def spec(self) -> ModelSpec:
        return ModelSpec(
            embedding=self.embedding(),
            layers=tuple(map(self.layer, range(self.config.num_hidden_layers))),
            final_norm=self.norm(None, self.final_norm_name),
            head=Linear(self._head_path, self.hidden, self.config.vocab_size) if self._head_path else None,
            vocabulary_rows=self.config.vocab_size,
        )

    def embedding(self) -> Embedding:
        return Embedding(self.path(None, "embed_tokens"), self.hidden)

    def layer(self, index: int) -> Layer:
        mixer = Sublayer(self.mixer(index), self.norm(index, "input_layernorm"))
        return Layer(
            (mixer, Sublayer(self.feed_forward(index), self.norm(index, "post_attention_layernorm")))
        )

    def mixer(self, index: int) -> Mixer:
        return self.attention(index)

    def attention(self, index: int) -> Attention:
        heads, size = self.config.num_attention_heads, self.head_size(index)
        return Attention(
            heads=heads,
            head_size=size,
            query=self.linear(index, f"{self.attention_name}.q_proj", self.hidden, heads * size),
            kv=self.keys_and_values(index),
            output=self.linear(index, f"{self.attention_name}.o_proj", heads * size, self.hidden),
            scale=size**-0.5,
            rope=self.rope(index),
            window=self.window(index),
            query_norm=self.head_norm(index, "q_norm", heads),
        )

    def keys_and_values(self, index: int) -> KeysAndValues:
        heads = self.kv_heads(index)
        width = heads * self.head_size(index)
        key, value = (
            self.linear(index, f"{self.attention_name}.{name}_proj", self.hidden, width) for name in "kv"
        )
        return KeysAndValues(heads, key, value, self.head_norm(index, "k_norm", heads))

    def head_size(self, index: int) -> int:
        return getattr(self.config, "head_dim", None) or self.hidden // int(self.config.num_attention_heads)

    def kv_heads(self, index: int) -> int:
        return int(self.config.num_key_value_heads)

    def head_norm(self, index: int, name: str, heads: int) -> Norm | None:
        """The norm of the queries or of the keys."""
        return None

    def rope(self, index: int) -> Rope | None:
        layer_type = self.config.layer_types[index] if self.rope_by_layer_type else None
        return read_rope(self.config, self.head_size(index), layer_type)

    def window(self, index: int) -> int | None:
        return None

    def feed_forward(self, index: int) -> FeedForward:
        return self.mlp(index)

    def mlp(self, index: int) -> Mlp:
        return self.split_mlp(index, "mlp", self.mlp_width(index))

    def mlp_width(self, index: int) -> int:
        return int(self.config.intermediate_size)

    def activation(self) -> Activation:
        if (name := getattr(self.config, self.activation_key)) not in _ACTIVATIONS:
            raise UnsupportedError(f"it has no {name} activation")
        return _ACTIVATIONS[name]

    # Building blocks for the methods above.

    def path(self, index: int | None, name: str) -> str:
        """The path of a module in a layer, or with no index in the decoder itself."""
        inside = name if index is None else f"layers.{index}.{name}"
        return f"{self._decoder_path}.{inside}".lstrip(".")

    def linear(self, index: int | None, name: str, inputs: int, outputs: int, first: int = 0) -> Linear:
        return Linear(self.path(index, name), inputs, outputs, first)

    def norm(self, index: int | None, name: str, size: int | None = None) -> Norm:
        epsilon = getattr(self.config, self.epsilon_key)
        return Norm(self.path(index, name), size or self.hidden, epsilon, self.norm_offset)

    def vector(self, index: int, name: str, size: int) -> Vector:
        return Vector(self.path(index, name), size)

    def split_mlp(self, index: int, name: str, width: int) -> Mlp:
        gate, up = (self.linear(index, f"{name}.{part}_proj", self.hidden, width) for part in ("gate", "up"))
        return Mlp(gate, up, self.linear(index, f"{name}.down_proj", width, self.hidden), self.activation())

    def stacked_mlps(self, index: int, name: str, count: int, width: int) -> Mlp:
        """Experts as transformers holds them: two tensors, of which the first is fused."""
        gate = Linear(self.path(index, f"{name}.gate_up_proj"), self.hidden, width, experts=count)
        down = Linear(self.path(index, f"{name}.down_proj"), width, self.hidden, experts=count)
        return Mlp(gate, replace(gate, first_output=width), down, self.activation())

    def fused_mlp(self, index: int, gate_up: str = "mlp.gate_up_proj", down: str = "mlp.down_proj") -> Mlp:
        width = self.mlp_width(index)
        gate, up = (self.linear(index, gate_up, self.hidden, width, first) for first in (0, width))
        return Mlp(gate, up, self.linear(index, down, width, self.hidden), self.activation())

    def partial_rope(self, index: int, interleaved: bool = False) -> Rope:
        fraction = self.config.rope_parameters.get("partial_rotary_factor", 1.0)
        return read_rope(self.config, int(self.head_size(index) * fraction), interleaved=interleaved)
