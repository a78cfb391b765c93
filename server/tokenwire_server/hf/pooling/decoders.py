"""Recognizes a decoder that classifies or embeds, which the batching runners can run without a head.

A runner then gives hidden states in place of logits. Pooling them, and the classifier's own small head, are
left to each job.
"""

from dataclasses import replace
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from tokenwire_server.api.pooling import Pooling
from tokenwire_server.hf.pooling.heads import linear_head
from tokenwire_server.hf.quantized.bnb_layers import dense_weight, linear_shape
from tokenwire_server.models.lora.low_rank import Updates


def decoder_pooling(model: Any, pooling: Pooling, updates: Updates | None) -> Pooling | None:
    """The pooling of the decoder's hidden states. None for another model, or one with another head."""
    config = model.config
    if (
        pooling.head != pooling.task
        or config.is_encoder_decoder
        or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        return None
    flags = [module.is_causal for module in model.base_model.modules() if hasattr(module, "is_causal")]
    if not (flags and all(flags) and getattr(config, "is_causal", True)):
        return None
    if pooling.task != "classify":
        return pooling
    head = getattr(model, "score", None)
    if not (head and linear_shape(head) and head.bias is None) or "score" in (updates or {}):
        return None
    pad_id = getattr(config.get_text_config(), "pad_token_id", None)
    return replace(pooling, modes=["lasttoken"], steps=[linear_head(dense_weight(head))], pad_id=pad_id)
