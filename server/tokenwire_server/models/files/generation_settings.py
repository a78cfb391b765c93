"""Reads a checkpoint's generation settings: sampling defaults, token rules and context length.

Each setting that `generate` would act on is either applied or refused by its name.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError
from transformers import GenerationConfig

from tokenwire_server.api.errors import InvalidRequestError, LoadError
from tokenwire_server.api.request import SAMPLING_TYPES, Sampling, TokenRules
from tokenwire_server.config.values import typed
from tokenwire_server.models.rope import parameters_by_layer_type

_GENERATE_NAMES = frozenset(GenerationConfig().to_dict())
# The sampling parameters that `generate` has under the same name.
SHARED_NAMES = [name for name in SAMPLING_TYPES if name in _GENERATE_NAMES]
# Settings that name tokens, or that change only transformers' speed or the form of its result.
_WITHOUT_EFFECT = re.compile(
    r"(bos|eos|pad|decoder_start)_token_id|_.*|transformers_version|output_.*|.*return_.*"
    r"|.*(cache|compile|assistant|lookbehind).*|prompt_lookup_num_tokens|max_matching_ngram_size"
    r"|use_mtp|speculation_type|continuous_batching_config|low_memory|prefill_chunk_size"
    r"|remove_invalid_values"  # logits that are not finite fail the request
)
# The value at which a setting is off, where that is not 0, false or empty.
_NEUTRAL = {"encoder_repetition_penalty": 1, "guidance_scale": 1, "num_beam_groups": 1}
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 2048


_Phrase = Annotated[list[NonNegativeInt], Field(min_length=1)]


class _Rules(BaseModel):
    """The applied settings that are not among SHARED_NAMES, and those that Sampling cannot hold alone."""

    do_sample: bool = False
    temperature: Annotated[float, Field(ge=0)] = 1.0
    stop_strings: str | list[str] = []
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    max_length: PositiveInt | None = None
    min_length: int = 0
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: NonNegativeInt | _Phrase | None = None
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[_Phrase] = []
    sequence_bias: list[tuple[_Phrase, Annotated[float, Field(lt=math.inf)]]] = []
    encoder_no_repeat_ngram_size: NonNegativeInt = 0


def in_effect(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that can change `generate`'s tokens. It passes over names that it does not know."""
    return {
        name: value
        for name, value in generation.items()
        if name in _GENERATE_NAMES
        and value is not None
        and (not _WITHOUT_EFFECT.fullmatch(name) or (name, value) == ("cache_implementation", "quantized"))
    }


def read_settings(generation: Mapping[str, Any]) -> tuple[dict[str, Any], TokenRules]:
    """The sampling parameters that the checkpoint sets, and its token rules."""
    settings = in_effect(generation)
    refused = [
        f"{name} = {value!r:.80}"
        for name, value in settings.items()
        if name not in (*SHARED_NAMES, *_Rules.model_fields)
        and (value != _NEUTRAL[name] if name in _NEUTRAL else value)
    ]
    if refused:
        raise LoadError(
            f"generation_config.json sets {', '.join(refused)}, which this server cannot apply; "
            "to serve the model without that, remove it from the file"
        )
    try:
        rules = _Rules.model_validate(settings)
    except ValidationError as errors:
        name = str(errors.errors()[0]["loc"][0])
        raise LoadError(f"generation_config.json: {name} cannot be {settings[name]!r:.80}") from None
    return _sampling_values(settings, rules), _token_rules(rules, as_list(generation.get("eos_token_id")))


def _sampling_values(settings: Mapping[str, Any], rules: _Rules) -> dict[str, Any]:
    values = {name: settings[name] for name in SHARED_NAMES if name in settings}
    if "early_stopping" in values:
        values["early_stopping"] = rules.early_stopping is True
    for name, value in values.items():
        try:
            whole = isinstance(value, float) and value.is_integer()  # other tools write a top_k of 20.0
            values[name] = typed(SAMPLING_TYPES[name], int(value) if whole else value)
        except ValueError as error:
            raise LoadError(f"generation_config.json: {name} {error}") from None
    if rules.do_sample:
        values.setdefault("temperature", 1.0)
    else:
        values.pop("temperature", None)
    if values.get("top_k", 0) < 0:  # some write -1 for "off"
        values["top_k"] = 0
    if rules.stop_strings:
        values["stop"] = as_list(rules.stop_strings)
    try:
        Sampling().overlaid(values)
    except InvalidRequestError as error:
        name = error.field.removeprefix("sampling.")
        raise LoadError(f"generation_config.json: {name} {error.problem}") from None
    return values


def _token_rules(rules: _Rules, end_ids: list[int]) -> TokenRules:
    words = [ids[0] for ids in rules.bad_words_ids if len(ids) == 1 and ids[0] not in end_ids]
    bad_phrases = [(ids, -math.inf) for ids in rules.bad_words_ids if len(ids) > 1]
    biases_after = defaultdict[tuple[int, ...], dict[int, float]](dict)
    for (*before, token_id), bias in (*rules.sequence_bias, *bad_phrases):
        biases_after[tuple(before)][token_id] = bias
    return TokenRules(
        first=rules.forced_bos_token_id,
        last=min(as_list(rules.forced_eos_token_id), default=None),
        never=(*rules.suppress_tokens, *words),
        not_first=rules.begin_suppress_tokens,
        biases_after=dict(biases_after),
        no_prompt_ngram_size=rules.encoder_no_repeat_ngram_size,
        max_length=rules.max_length,
        min_length=rules.min_length,
        do_sample_temperature=rules.temperature or 1.0,
        renormalize=rules.renormalize_logits,
        never_stops_early=rules.early_stopping == "never",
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
