"""Puts a decoder that classifies or embeds into the form that the batching runners take.

That is its causal language model, with the identity matrix as the head, so that its "logits" are its hidden
states. Pooling them, and the classifier's own small head, are left to each job.
"""

import logging
from dataclasses import replace
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from tokenwire_server.api.pooling import Pooling
from tokenwire_server.hf.quantized.bnb_layers import dense_weight, linear_shape
from tokenwire_server.models.lora.low_rank import Updates
from tokenwire_server.models.pooling.heads import linear_head

log = logging.getLogger(__name__)

# What a language model does to its logits after the head, and the values that switch it off.
_LOGIT_SETTINGS = {"final_logit_softcapping": None, "logits_scaling": 1.0, "logit_scale": 1.0}


def as_decoder(model: Any, pooling: Pooling, updates: Updates | None) -> tuple[Any, Pooling, str] | None:
    """The language model, its pooling and the prefix that its paths gain. None if the model is no decoder."""
    if pooling.reads_logits:  # it is a language model already
        return None
    base, config = model.base_model, model.config
    flags = [module.is_causal for module in base.modules() if hasattr(module, "is_causal")]
    if not (flags and all(flags) and getattr(config, "is_causal", True)) or config.is_encoder_decoder:
        return None
    if pooling.task == "classify":
        head = getattr(model, "score", None)
        if not (head and linear_shape(head) and head.bias is None) or "score" in (updates or {}):
            return None
        pad_id = getattr(config.get_text_config(), "pad_token_id", None)
        pooling = replace(
            pooling, modes=["lasttoken"], steps=[linear_head(dense_weight(head))], pad_id=pad_id
        )
    try:
        decoder = _with_identity_head(base, config)
    except Exception:  # an unusual model fails in its own way, and its own class still serves it
        log.debug("the model cannot run as a language model", exc_info=True)
        return None
    return decoder and (decoder, pooling, f"{decoder.base_model_prefix}." if base is model else "")


def _with_identity_head(base: Any, config: Any) -> Any:
    language_model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        decoder = language_model(config)
    if type(decoder.base_model) is not type(base):
        return None
    for name, value in _LOGIT_SETTINGS.items():
        for holder in (config, decoder):
            if hasattr(holder, name):
                setattr(holder, name, value)
    setattr(decoder, decoder.base_model_prefix, base)
    width, last = decoder.get_output_embeddings().in_features, [*base.parameters()][-1]
    head = torch.nn.Linear(width, width, bias=False, device=last.device, dtype=base.dtype)
    torch.nn.init.eye_(head.weight)
    decoder.set_output_embeddings(head)
    decoder.gives_hidden_states = True
    decoder.eval().requires_grad_(False)

    hidden: list[torch.Tensor] = []
    hook = base.register_forward_hook(lambda _, __, output: hidden.append(output[0]))
    try:
        with torch.inference_mode():
            logits = decoder(
                input_ids=torch.ones(1, 1, dtype=torch.long, device=base.device), use_cache=False
            ).logits
    finally:
        hook.remove()
    return (
        decoder
        if torch.allclose(logits.float().cpu(), hidden[0].float().cpu(), rtol=1e-3, atol=1e-5)
        else None
    )
