"""Reads a checkpoint's generation settings: sampling defaults, token rules and context length."""

import math
import re
from collections.abc import Mapping
from typing import Any

from tokenwire_server.api.errors import InvalidRequestError, LoadError
from tokenwire_server.api.request import Sampling, TokenRules
from tokenwire_server.models.rope import parameters_by_layer_type

_SHARED_NAMES = (
    "max_new_tokens",
    "min_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
)
# By --sampling-defaults. Applying typical_p under the older rule would change existing deployments' replies.
_SAMPLING_NAMES = {"tokenwire": _SHARED_NAMES, "transformers": (*_SHARED_NAMES, "typical_p")}
_OTHERS_APPLIED = ("do_sample", "stop_strings", "suppress_tokens", "bad_words_ids", "forced_bos_token_id")
# Settings that name tokens, or that change only transformers' speed or the form of its result.
_WITHOUT_EFFECT = re.compile(
    r"(bos|eos|pad|decoder_start)_token_id|_.*|transformers_version|output_.*|return_.*"
    r"|.*(cache|compile|assistant|lookbehind).*|prompt_lookup_num_tokens|max_matching_ngram_size"
    r"|use_mtp|speculation_type|continuous_batching_config|low_memory|prefill_chunk_size"
)
# The value at which a setting is off, where that is not 0, false or empty.
_NEUTRAL = {
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
    "length_penalty": 1,
    "max_length": 20,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
}
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 2048


def sampling_values(generation: Mapping[str, Any], rule: str) -> dict[str, Any]:
    """The values that replace the built-in defaults, under a rule of --sampling-defaults.

    Those are `generate`'s own but for two: the temperature, and the length, where its 20 tokens would cut
    nearly every reply.
    """
    values = {name: generation[name] for name in _SAMPLING_NAMES[rule] if generation.get(name) is not None}
    do_sample = generation.get("do_sample")
    if do_sample is False or (rule == "transformers" and not do_sample):
        values["temperature"] = 0.0
    elif rule == "transformers":
        values.setdefault("temperature", 1.0)
    if isinstance(top_k := values.get("top_k"), int | float) and top_k < 0:  # some write -1 for "off"
        values["top_k"] = 0
    if stops := as_list(generation.get("stop_strings")):
        values["stop"] = stops
    return values


def sampling_defaults(generation: Mapping[str, Any], rule: str) -> Sampling:
    values = sampling_values(generation, rule)
    for name, value in values.items():
        if name != "stop" and not isinstance(value, int | float):
            raise LoadError(f"generation_config.json: {name} must be a number, got {value!r:.80}")
    try:
        return Sampling().overlaid(values)
    except InvalidRequestError as error:
        name = error.field.removeprefix("sampling.")
        raise LoadError(f"generation_config.json: {name} {error.problem}") from None


def not_applied(generation: Mapping[str, Any], rule: str) -> dict[str, Any]:
    """The settings that are switched on and that the server does not apply, unknown ones included."""
    found = {
        name: value
        for name, value in generation.items()
        if name not in (*_SAMPLING_NAMES[rule], *_OTHERS_APPLIED)
        and not _WITHOUT_EFFECT.fullmatch(name)
        and value is not None
        and (value != _NEUTRAL[name] if name in _NEUTRAL else value)
    }
    if phrases := [ids for ids in generation.get("bad_words_ids") or () if len(ids) > 1]:
        found["bad_words_ids of several tokens"] = phrases
    return found


def token_rules(generation: Mapping[str, Any]) -> TokenRules:
    ends = as_list(generation.get("eos_token_id"))
    words = [ids[0] for ids in generation.get("bad_words_ids") or () if len(ids) == 1 and ids[0] not in ends]
    return TokenRules(
        generation.get("forced_bos_token_id"), (*as_list(generation.get("suppress_tokens")), *words)
    )


def context_tokens(tokenizer: Any, config: Any, wanted: int | None) -> int:
    """The context length: --max-context if the model can reach it, or else the model's own."""
    text_config = config.get_text_config(decoder=True)
    for name in _CONTEXT_NAMES:
        if (stated := getattr(text_config, name, None) or 0) > 0:
            if wanted and wanted > (longest := _longest_context(text_config, stated)):
                scaled = f", which its rope scaling extends to {longest:.0f}" if longest > stated else ""
                raise LoadError(f"--max-context {wanted} is more than the model's {name} of {stated}{scaled}")
            return wanted or int(stated)
    # A tokenizer without a limit holds a huge placeholder.
    return wanted or (tokenizer.model_max_length if tokenizer.model_max_length < 2**24 else _UNSTATED_CONTEXT)


def _longest_context(config: Any, stated: int) -> float:
    """The most that --max-context may be. Scaled rope and relative positions reach past the stated length."""
    if hasattr(config, "relative_attention_num_buckets"):
        return math.inf

    def reach(rope: Mapping[str, Any]) -> float:
        # llama3 and longrope configs state the scaled length.
        if rope.get("rope_type") not in ("linear", "dynamic", "yarn"):
            return stated
        original = rope.get("original_max_position_embeddings") if rope["rope_type"] == "yarn" else None
        return float(max(stated, (original or stated) * (rope.get("factor") or 1)))

    return min(map(reach, parameters_by_layer_type(config)))


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
