"""Chooses the transformers class that generates text from a saved model."""

from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
)

from tokenwire_server.models.towers import without_towers


def model_class(config: Any, trust_remote_code: bool) -> Any:
    """A class with `from_pretrained` and `from_config`."""
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    if trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ()):
        return AutoModelForCausalLM
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # transformers lists audio-and-text decoders with the encoder-decoder models.
    for mapping in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING):
        wrapper = mapping.get(type(config), None)
        saved_as_causal = causal not in (None, wrapper) and causal.__name__ in (config.architectures or ())
        if wrapper and config.get_text_config(decoder=True) is not config and not saved_as_causal:
            return without_towers(wrapper)
    return AutoModelForCausalLM
