"""Reads a BERT-like classifier or embedder, as transformers has loaded it, into an Encoder."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.api.pooling import Head
from tokenwire_server.models.encoder import Activation, Dense, Encoder, EncoderLayer, LayerNorm
from tokenwire_server.models.lora.low_rank import Updates

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class _Family:
    """The paths of a family's modules. The defaults are BERT's."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_end: tuple[str, str] = ("attention.output.dense", "attention.output.LayerNorm")
    mlp: tuple[str, str, str] = ("intermediate.dense", "output.dense", "output.LayerNorm")
    activation_key: str = "hidden_act"
    head: tuple[str, str] = ("bert.pooler.dense", "classifier")
    head_activation: Activation = "tanh"


_ROBERTA = _Family(head=("classifier.dense", "classifier.out_proj"))
FAMILIES = {
    "bert": _Family(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "electra": replace(_ROBERTA, head_activation="gelu"),
    "mpnet": replace(
        _ROBERTA,
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_end=("attention.attn.o", "attention.LayerNorm"),
    ),
    "distilbert": _Family(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_end=("attention.out_lin", "sa_layer_norm"),
        mlp=("ffn.lin1", "ffn.lin2", "output_layer_norm"),
        activation_key="activation",
        head=("pre_classifier", "classifier"),
        head_activation="relu",
    ),
}


def read_encoder(model: Any, updates: Updates | None, head: Head) -> Encoder:
    """The model with `updates` merged into copies of its weights. Other tensors are the model's own."""
    config, base, family = model.config, model.base_model, FAMILIES[model.config.model_type]
    if not type(model).__module__.startswith("transformers."):
        raise UnsupportedError("the model brings its own code")
    if getattr(config, "is_decoder", False) or hasattr(base, "embeddings_project"):
        raise UnsupportedError("the model is causal, or projects its embeddings")
    if (activation := getattr(config, family.activation_key)) not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {activation} is not supported")
    adapted = {model.get_submodule(path): update for path, update in (updates or {}).items()}

    def dense(parent: Any, *paths: str, activation: Activation = "none") -> Dense:
        modules = [parent.get_submodule(path) for path in paths]
        if any(type(each) is not torch.nn.Linear or each.bias is None for each in modules):
            raise UnsupportedError(f"{paths[0]} is not a plain linear layer")
        parts = [
            adapted[each].merged(each.weight, each.bias) if each in adapted else (each.weight, each.bias)
            for each in modules
        ]
        weight, bias = (torch.cat(each) if len(each) > 1 else each[0] for each in zip(*parts, strict=True))
        return Dense(weight, bias, activation)

    (output, attention_norm), (up, down, mlp_norm) = family.attention_end, family.mlp
    layers = [
        EncoderLayer(
            qkv=dense(layer, *family.qkv),
            output=dense(layer, output),
            attention_norm=_norm(layer, attention_norm),
            up=dense(layer, up, activation=_ACTIVATIONS[activation]),
            down=dense(layer, down),
            mlp_norm=_norm(layer, mlp_norm),
        )
        for layer in base.get_submodule(family.layers)
    ]
    classifier = []
    if head == "tag":
        classifier = [dense(model, "classifier")]
    elif head == "classify":
        first, last = family.head
        classifier = [dense(model, first, activation=family.head_activation), dense(model, last)]
    embeddings = base.embeddings
    tables = [getattr(embeddings, f"{name}_embeddings", None) for name in ("word", "position", "token_type")]
    return Encoder(
        tables=[table.weight for table in tables if table is not None],
        embedding_norm=_norm(embeddings, "LayerNorm"),
        layers=layers,
        heads=config.num_attention_heads,
        classifier=classifier,
        first_token_only=head == "classify",
        pad_position=embeddings.position_embeddings.padding_idx,
        relative_bias=_relative_bias(base) if config.model_type == "mpnet" else None,
    )


def _norm(parent: Any, path: str) -> LayerNorm:
    module = parent.get_submodule(path)
    return LayerNorm(module.weight, module.bias, module.eps)


def _relative_bias(mpnet: Any) -> Tensor:
    reach = mpnet.config.max_position_embeddings
    buckets = mpnet.encoder.relative_position_bucket(torch.arange(-reach, reach + 1, device=mpnet.device))
    bias: Tensor = mpnet.encoder.relative_attention_bias(buckets)
    return bias.T.contiguous()
