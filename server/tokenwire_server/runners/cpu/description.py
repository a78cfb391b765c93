"""Describes a stock transformers model as the data that the C++ decoder runs."""

from typing import Any

import torch

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.quantization import is_quantized, linear_shape, quantized_parts, to_int8
from tokenwire_server.runners.cpu import abi
from tokenwire_server.runners.cpu.packing import Packer, discard

_CLASSES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Gemma2ForCausalLM",
)
_ROPE_SLICE = 8192


def check_supported(model: Any) -> None:
    kind = type(model)
    # Remote code may take a stock name and compute something else.
    if kind.__name__ not in _CLASSES or not kind.__module__.startswith("transformers.models."):
        raise UnsupportedError(f"{kind.__name__} is not a stock Llama, Mistral, Qwen2, Qwen3 or Gemma 2")
    if any(parameter.device.type != "cpu" for parameter in model.parameters()):
        raise UnsupportedError("the model is not on the CPU")
    if _activation(model.config) not in abi.ACTIVATIONS:
        raise UnsupportedError(f"it has no {_activation(model.config)} activation")
    if type(model.model.embed_tokens).__module__.partition(".")[0] not in ("torch", "transformers"):
        raise UnsupportedError(f"it has no {type(model.model.embed_tokens).__name__} layer")
    for path in linear_paths(model):
        module = model.get_submodule(path)
        if not linear_shape(module):
            raise UnsupportedError(f"it has no {type(module).__name__} layer")
        state = getattr(module.weight, "quant_state", None)
        if state and module.in_features % state.blocksize:
            raise UnsupportedError(f"the 4-bit blocks of {path} run across its rows")


def linear_paths(model: Any) -> list[str]:
    """In the order in which the decoder numbers them."""
    layers = range(len(model.model.layers))
    return [*(f"model.layers.{index}.{path}" for index in layers for path in abi.PROJECTIONS), "lm_head"]


def describe(model: Any, context: int, packer: Packer, consume: bool, int8_head: bool) -> abi.Model:
    """With `consume`, each stock weight is discarded once it is packed, so that memory never holds both."""
    config, body = model.config, model.model
    attention = body.layers[0].self_attn
    gemma = config.model_type == "gemma2"

    def norm(module: Any) -> int | None:
        if module is None:
            return None
        return packer.floats(module.weight.float() + 1 if gemma else module.weight)

    in_float32 = model.dtype == torch.float32
    packed: dict[int, abi.Matrix] = {}  # by address, so that tied weights are packed once

    def with_bias(weights: abi.Matrix, module: Any) -> abi.Matrix:
        result = abi.Matrix.from_buffer_copy(weights)
        bias = getattr(module, "bias", None)
        result.bias = None if bias is None else packer.floats(bias, result.outputs)
        return result

    def matrix(module: Any) -> abi.Matrix:
        weight = module.weight.data
        if weight.data_ptr() not in packed:
            packed[weight.data_ptr()] = (
                packer.quantized(quantized_parts(module), in_float32)
                if is_quantized(module)
                else packer.matrix(weight)
            )
            if consume:
                discard(weight)
        return with_bias(packed[weight.data_ptr()], module)

    def describe_head(head: Any) -> abi.Matrix:
        if not int8_head or is_quantized(head):
            return matrix(head)
        weights = packer.quantized(to_int8(head.weight), in_float32)
        if consume and head.weight.data_ptr() != body.embed_tokens.weight.data_ptr():
            discard(head.weight.data)
        return with_bias(weights, head)

    def describe_layer(layer: Any) -> abi.Layer:
        return abi.Layer(
            projections=tuple(matrix(layer.get_submodule(path)) for path in abi.PROJECTIONS),
            attention_norm=norm(layer.input_layernorm),
            # In Gemma 2 "post attention" norms the branch; elsewhere it is the MLP's input norm.
            mlp_norm=norm(layer.pre_feedforward_layernorm if gemma else layer.post_attention_layernorm),
            attention_output_norm=norm(layer.post_attention_layernorm if gemma else None),
            mlp_output_norm=norm(layer.post_feedforward_layernorm if gemma else None),
            query_norm=norm(getattr(layer.self_attn, "q_norm", None)),
            key_norm=norm(getattr(layer.self_attn, "k_norm", None)),
            window=_window(config, layer.self_attn) or 0,
        )

    embedding = body.embed_tokens.weight
    # The two largest go first, while the least else has been read.
    head, packed_embedding = describe_head(model.lm_head), matrix(body.embed_tokens)
    layers = [describe_layer(layer) for layer in body.layers]
    return abi.Model(
        embedding=packed_embedding,
        head=head,
        layers=(abi.Layer * len(layers))(*layers),
        final_norm=norm(body.norm),
        rope=packer.floats(_rope_table(body.rotary_emb, context)),
        layer_count=len(layers),
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=attention.head_dim,
        activation=abi.ACTIVATIONS[_activation(config)],
        cache_format=abi.FORMATS[model.dtype],
        norm_epsilon=config.rms_norm_eps,
        # transformers rounds the scale to the weights' type.
        embedding_scale=torch.tensor(config.hidden_size**0.5).to(embedding.dtype).item() if gemma else 1,
        attention_scale=attention.scaling,
        attention_softcap=(gemma and config.attn_logit_softcapping) or 0,
        logit_softcap=(gemma and config.final_logit_softcapping) or 0,
    )


def _rope_table(rotary: Any, context: int) -> torch.Tensor:
    """The stock module makes it, so that every kind of rope scaling comes out right."""
    slices = []
    for positions in torch.arange(context).split(_ROPE_SLICE):
        cos, sin = rotary(torch.zeros(1), positions[None])
        slices.append(torch.cat([cos[0].chunk(2, dim=1)[0], sin[0].chunk(2, dim=1)[0]], dim=1))
    return torch.cat(slices)


def _activation(config: Any) -> str:
    return str(config.hidden_activation if config.model_type == "gemma2" else config.hidden_act)


def _window(config: Any, attention: Any) -> int | None:
    window: int | None = getattr(
        config if config.model_type == "mistral" else attention, "sliding_window", None
    )
    return window
