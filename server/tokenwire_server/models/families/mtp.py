"""The multi-token prediction (MTP) heads that some families are released with, each as a ModelSpec.

A head is one more layer. From a token's last hidden state and the next token, it predicts the one after.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from tokenwire_server.models.families import family_of, hybrids, mixtures
from tokenwire_server.models.spec import HiddenInput, Layer, Linear, ModelSpec, Sublayer


@dataclass(frozen=True)
class HeadSpec:
    spec: ModelSpec  # with the served model's embedding and LM head
    prefix: str  # of its own tensors' names


def describe_head(config: Any, served: ModelSpec, dtype: torch.dtype) -> HeadSpec | None:
    """The head that such a model is released with, or None if its family has none."""
    kind, text = family_of(config), config.get_text_config(decoder=True)
    if kind is mixtures.Glm4Moe:  # it is numbered after the last layer
        root, index, owner = "model", text.num_hidden_layers, text.num_hidden_layers
        names = "eh_proj", "enorm", "hnorm", "shared_head.norm"
    elif kind and issubclass(kind, hybrids.Qwen3_5):
        root, index, owner = "mtp", 0, None
        names = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    else:
        return None
    family = kind(text, root, None, dtype)
    path, width = family.path(owner, names[0]), family.hidden
    token, hidden = (Linear(f"{path}.{half}", width, width) for half in ("token", "hidden"))
    token_norm, hidden_norm, final_norm = (family.norm(owner, name) for name in names[1:])
    attention = Sublayer(family.attention(index), family.norm(index, "input_layernorm"))
    feed_forward = Sublayer(family.feed_forward(index), family.norm(index, "post_attention_layernorm"))
    spec = replace(
        served,
        hidden_input=HiddenInput(path, token_norm, token, hidden_norm, hidden),
        layers=(Layer((attention, feed_forward)),),
        final_norm=final_norm,
    )
    return HeadSpec(spec, family.path(owner, ""))
