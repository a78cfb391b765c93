"""What a checkpoint says about generating: its sampling defaults and its context length."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from tokenwire_server.api.errors import InvalidRequestError, LoadError
from tokenwire_server.api.request import Sampling, TokenRules

log = logging.getLogger(__name__)

_SHARED_NAMES = (
    "max_new_tokens",
    "min_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
)
# Settings that change transformers' answer and have no counterpart here, with their neutral values.
_NOT_APPLIED = {
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_length": 20,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "top_h": None,
    "typical_p": 1,
}
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 2048


def sampling_defaults(generation: Mapping[str, Any]) -> Sampling:
    values = {name: generation[name] for name in _SHARED_NAMES if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    if values.get("top_k", 0) < 0:  # some checkpoints write -1 for "off"
        values["top_k"] = 0
    values["stop"] = as_list(generation.get("stop_strings"))
    skipped = [name for name, neutral in _NOT_APPLIED.items() if generation.get(name) not in (None, neutral)]
    if any(len(ids) > 1 for ids in generation.get("bad_words_ids") or ()):
        skipped.append("bad_words_ids of several tokens")
    if skipped:
        log.warning("generation_config sets %s, which tokenwire does not apply", ", ".join(skipped))
    try:
        return Sampling().overlaid(values)
    except InvalidRequestError as error:
        name = error.field.removeprefix("sampling.")
        raise LoadError(f"generation_config.json: {name} {error.problem}") from None


def token_rules(generation: Mapping[str, Any]) -> TokenRules:
    ends = as_list(generation.get("eos_token_id"))
    words = [ids[0] for ids in generation.get("bad_words_ids") or () if len(ids) == 1 and ids[0] not in ends]
    return TokenRules(
        generation.get("forced_bos_token_id"), (*as_list(generation.get("suppress_tokens")), *words)
    )


def context_tokens(tokenizer: Any, config: Any, wanted: int | None) -> int:
    text_config = config.get_text_config(decoder=True)
    for name in _CONTEXT_NAMES:
        if (stated := getattr(text_config, name, None) or 0) > 0:
            if wanted and wanted > _longest_context(text_config, stated):
                raise LoadError(f"--max-context {wanted} is more than the model's {name} of {stated}")
            return wanted or int(stated)
    # A tokenizer without a limit holds a huge placeholder.
    return wanted or (tokenizer.model_max_length if tokenizer.model_max_length < 2**24 else _UNSTATED_CONTEXT)


def _longest_context(config: Any, stated: int) -> float:
    """Some models state the length that they were trained at, and are built to go past it."""
    if hasattr(config, "relative_attention_num_buckets"):
        return math.inf
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":
        return float(
            max(stated, rope.get("original_max_position_embeddings", stated) * (rope.get("factor") or 1))
        )
    return stated


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
