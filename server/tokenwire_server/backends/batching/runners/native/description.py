"""Describes a stock transformers model as the data that the C++ decoder runs."""

from typing import Any

import torch

from tokenwire_server.backends.batching.runners.native import abi
from tokenwire_server.backends.batching.runners.native.packing import Packer
from tokenwire_server.errors import UnsupportedError

_CLASSES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Gemma2ForCausalLM",
)
_PROJECTIONS = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def check_supported(model: Any) -> None:
    kind = type(model)
    # Remote code may take a stock name and compute something else.
    if kind.__name__ not in _CLASSES or not kind.__module__.startswith("transformers.models."):
        raise UnsupportedError(f"{kind.__name__} is not a stock Llama, Mistral, Qwen2, Qwen3 or Gemma 2")
    if any(parameter.device.type != "cpu" for parameter in model.parameters()):
        raise UnsupportedError("the model is not on the CPU")
    if _activation(model.config) not in abi.ACTIVATIONS:
        raise UnsupportedError(f"it has no {_activation(model.config)} activation")
    for layer in model.model.layers:
        for path in _PROJECTIONS.values():
            if type(module := layer.get_submodule(path)) is not torch.nn.Linear:
                raise UnsupportedError(f"it has no {type(module).__name__} layer")


def describe(model: Any, context: int, packer: Packer) -> abi.Model:
    config, body = model.config, model.model
    attention = body.layers[0].self_attn
    gemma = config.model_type == "gemma2"

    def norm(module: Any) -> int | None:
        if module is None:
            return None
        return packer.floats(module.weight.float() + 1 if gemma else module.weight)

    def describe_layer(layer: Any) -> abi.Layer:
        linears = {name: layer.get_submodule(path) for name, path in _PROJECTIONS.items()}
        return abi.Layer(
            **{name: packer.matrix(linear.weight, linear.bias) for name, linear in linears.items()},
            attention_norm=norm(layer.input_layernorm),
            # In Gemma 2 "post attention" norms the branch; elsewhere it is the MLP's input norm.
            mlp_norm=norm(layer.pre_feedforward_layernorm if gemma else layer.post_attention_layernorm),
            attention_output_norm=norm(layer.post_attention_layernorm if gemma else None),
            mlp_output_norm=norm(layer.post_feedforward_layernorm if gemma else None),
            query_norm=norm(getattr(layer.self_attn, "q_norm", None)),
            key_norm=norm(getattr(layer.self_attn, "k_norm", None)),
            window=_window(config, layer.self_attn) or 0,
        )

    layers = [describe_layer(layer) for layer in body.layers]
    embedding = body.embed_tokens.weight
    head = packer.matrix(model.lm_head.weight, model.lm_head.bias)
    # The stock module makes the table, so that every kind of rope scaling comes out right.
    cos, sin = body.rotary_emb(torch.zeros(1), torch.arange(context)[None])
    half = attention.head_dim // 2
    return abi.Model(
        embedding=head if embedding is model.lm_head.weight else packer.matrix(embedding),
        head=head,
        layers=(abi.Layer * len(layers))(*layers),
        final_norm=norm(body.norm),
        rope=packer.floats(torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)),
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


def _activation(config: Any) -> str:
    return str(config.hidden_activation if config.model_type == "gemma2" else config.hidden_act)


def _window(config: Any, attention: Any) -> int | None:
    window: int | None = getattr(
        config if config.model_type == "mistral" else attention, "sliding_window", None
    )
    return window
