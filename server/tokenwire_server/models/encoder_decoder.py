"""An encoder-decoder model as plain data, and the families that make one. Tensors are named by path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenwire_server.api.errors import UnsupportedError


@dataclass(frozen=True)
class Sublayer:
    """Attention or an MLP, with its norm."""

    norm: str
    inputs: Sequence[str]  # the query, key and value layers; or an MLP's first layer or two
    output: str


@dataclass(frozen=True)
class Layer:
    attention: Sublayer
    cross_attention: Sublayer | None
    mlp: Sublayer


@dataclass(frozen=True)
class RelativeBias:
    """T5's table of attention biases, with a row for each bucket of distances."""

    path: str
    max_distance: int


@dataclass(frozen=True)
class Stack:
    """The encoder or the decoder."""

    embeddings: str
    heads: int
    layers: Sequence[Layer]
    embedding_scale: float = 1
    positions: str | None = None  # a table that is added to the embeddings
    position_offset: int = 0
    relative_bias: RelativeBias | None = None
    embedding_norm: str | None = None
    final_norm: str | None = None


@dataclass(frozen=True)
class EncoderDecoderSpec:
    encoder: Stack
    decoder: Stack
    activation: str  # by transformers' name
    pre_norm: bool  # whether a norm comes before its sublayer, and not after the residual sum
    rms_norm: bool = False
    epsilon: float = 1e-5
    attention_scale: float | None = None  # None is 1 / sqrt(head size)
    head: str = "lm_head"
    head_input_scale: float = 1
    logit_bias: str | None = None


def _t5(config: Any) -> EncoderDecoderSpec:
    def attention(at: str, name: str) -> Sublayer:
        return Sublayer(f"{at}.layer_norm", [f"{at}.{name}.{part}" for part in "qkv"], f"{at}.{name}.o")

    def layer(at: str, is_decoder: bool) -> Layer:
        last, inputs = f"{at}.{2 if is_decoder else 1}", ("wi_0", "wi_1") if config.is_gated_act else ("wi",)
        mlp = f"{last}.DenseReluDense"
        return Layer(
            attention(f"{at}.0", "SelfAttention"),
            attention(f"{at}.1", "EncDecAttention") if is_decoder else None,
            Sublayer(f"{last}.layer_norm", [f"{mlp}.{name}" for name in inputs], f"{mlp}.wo"),
        )

    def stack(side: str, count: int) -> Stack:
        bias = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
        return Stack(
            f"{side}.embed_tokens",
            config.num_heads,
            [layer(f"{side}.block.{index}.layer", side == "decoder") for index in range(count)],
            relative_bias=RelativeBias(bias, config.relative_attention_max_distance),
            final_norm=f"{side}.final_layer_norm",
        )

    return EncoderDecoderSpec(
        stack("encoder", config.num_layers),
        stack("decoder", config.num_decoder_layers),
        config.dense_act_fn,
        pre_norm=True,
        rms_norm=True,
        epsilon=config.layer_norm_epsilon,
        attention_scale=1,
        head_input_scale=config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1,
    )


def _bart(config: Any, pre_norm: bool, norms_embeddings: bool, position_offset: int) -> EncoderDecoderSpec:
    def attention(at: str) -> Sublayer:
        return Sublayer(f"{at}_layer_norm", [f"{at}.{part}_proj" for part in "qkv"], f"{at}.out_proj")

    def layer(at: str, is_decoder: bool) -> Layer:
        return Layer(
            attention(f"{at}.self_attn"),
            attention(f"{at}.encoder_attn") if is_decoder else None,
            Sublayer(f"{at}.final_layer_norm", [f"{at}.fc1"], f"{at}.fc2"),
        )

    def stack(side: str) -> Stack:
        at, count = f"model.{side}", getattr(config, f"{side}_layers")
        return Stack(
            f"{at}.embed_tokens",
            getattr(config, f"{side}_attention_heads"),
            [layer(f"{at}.layers.{index}", side == "decoder") for index in range(count)],
            embedding_scale=config.d_model**0.5 if config.scale_embedding else 1,
            positions=f"{at}.embed_positions",
            position_offset=position_offset,
            embedding_norm=f"{at}.layernorm_embedding" if norms_embeddings else None,
            final_norm=f"{at}.layer_norm" if pre_norm else None,
        )

    return EncoderDecoderSpec(
        stack("encoder"),
        stack("decoder"),
        config.activation_function,
        pre_norm,
        logit_bias="final_logits_bias",
    )


# By model_type.
FAMILIES: dict[str, Callable[[Any], EncoderDecoderSpec]] = {
    "t5": _t5,
    "mt5": _t5,
    "bart": partial(_bart, pre_norm=False, norms_embeddings=True, position_offset=2),
    "mbart": partial(_bart, pre_norm=True, norms_embeddings=True, position_offset=2),
    "marian": partial(_bart, pre_norm=False, norms_embeddings=False, position_offset=0),
    "pegasus": partial(_bart, pre_norm=True, norms_embeddings=False, position_offset=0),
}


def describe(config: Any) -> EncoderDecoderSpec:
    if config.model_type not in FAMILIES:
        raise UnsupportedError(f"{config.model_type} is not in its table of encoder-decoder families")
    return FAMILIES[config.model_type](config)
