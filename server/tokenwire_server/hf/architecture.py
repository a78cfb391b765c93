"""Chooses the transformers class that loads a saved model for its task."""

import copy
import logging
import re
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTextEncoding,
    AutoModelForTokenClassification,
)

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.pooling import Head
from tokenwire_server.hf.towers import without_towers

log = logging.getLogger(__name__)

_OTHER_TASK = re.compile(r"For\w*(Classification|QuestionAnswering|MaskedLM|MultipleChoice|Reward|Retrieval)")


def model_class(name: str, config: Any, trust_remote_code: bool, task: Head = "generate") -> Any:
    """The class to load the model with. It has `from_pretrained` and `from_config`."""
    if task == "classify":
        return AutoModelForSequenceClassification
    if task == "tag":
        return AutoModelForTokenClassification
    if task == "embed":
        return AutoModelForTextEncoding if config.model_type in ("t5", "mt5", "umt5") else AutoModel
    saved_as = (config.architectures or [""])[0]
    if _OTHER_TASK.search(saved_as):
        raise LoadError(f"{name!r} was saved as a {saved_as}, which does not generate text")
    auto_map = getattr(config, "auto_map", None) or ()
    if config.is_encoder_decoder and (type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING or auto_map):
        return AutoModelForSeq2SeqLM
    if trust_remote_code and "AutoModelForCausalLM" in auto_map:
        return AutoModelForCausalLM
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # transformers lists audio-and-text decoders with the encoder-decoder models.
    for mapping in (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING):
        wrapper: Any = mapping.get(type(config), None)
        if (
            wrapper
            and not config.is_encoder_decoder
            and (causal in (None, wrapper) or causal.__name__ != saved_as)
        ):
            return without_towers(wrapper)
    if config.is_encoder_decoder or not (causal or auto_map):
        raise LoadError(f"{name!r} is a {config.model_type} model, which does not generate text from text")
    return AutoModelForCausalLM


def skeleton_of(loader: Any, config: Any, dtype: torch.dtype | None) -> Any:
    """The model on the meta device, with its names and shapes and no memory. None if that fails."""
    try:
        with torch.device("meta"):
            # Remote code is left out: this call would fetch it without the pinned revision.
            return loader.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)
    except Exception:  # loading it for real gives the better message
        log.debug("cannot build the model on the meta device", exc_info=True)
        return None
