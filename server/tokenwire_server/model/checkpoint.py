"""Loads a saved model with transformers, whole or not at all."""

import logging
from dataclasses import dataclass
from typing import Any

from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
)

from tokenwire_server.config import Config
from tokenwire_server.errors import StartupError
from tokenwire_server.model import generation_settings, placement
from tokenwire_server.model.source import Source
from tokenwire_server.request import Sampling

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    model: Any
    tokenizer: Any
    defaults: Sampling
    end_ids: set[int]
    context_tokens: int
    vocabulary_rows: int
    decoder_start_id: int | None  # encoder-decoder models only


def load_checkpoint(config: Config) -> Checkpoint:
    try:
        return _load(Source.find(config.model, config.revision), config)
    except StartupError:
        raise
    except Exception as error:  # damaged files raise every kind, from five libraries
        log.debug("loading failed", exc_info=True)
        cause = " ".join(str(error).split()).replace("`trust_remote_code=True`", "--trust-remote-code")
        raise StartupError(f"cannot load {config.model!r}: {cause or type(error).__name__}") from error


def _load(source: Source, config: Config) -> Checkpoint:
    if source.file("adapter_config.json"):
        raise StartupError(f"{config.model!r} holds a peft adapter; merge it into its base to serve it")
    if not source.file("config.json"):
        raise StartupError(f"{config.model!r} has no config.json, so it is not a saved model")
    options: dict[str, Any] = {"revision": source.revision, "trust_remote_code": config.trust_remote_code}
    model_config = AutoConfig.from_pretrained(source.location, **options)
    tokenizer = AutoTokenizer.from_pretrained(source.location, **options)
    if set(tokenizer.get_vocab().values()) <= set(tokenizer.added_tokens_decoder):
        # transformers builds an empty tokenizer when the files are missing.
        raise StartupError(f"{config.model!r} has no tokenizer; save one there with save_pretrained")
    context = generation_settings.context_tokens(tokenizer, model_config, config.max_context)
    model = _load_model(source, model_config, config, options)

    # transformers passes over a generation_config.json that it cannot parse, and with it the end tokens.
    generation = model.generation_config.to_dict() | source.json("generation_config.json")
    start_id = None
    if model_config.is_encoder_decoder:
        stated = (generation.get("decoder_start_token_id"), generation.get("bos_token_id"))
        start_id = next(token_id for token_id in stated if token_id is not None)
    # Its values would leak into `generate` beside ours.
    model.generation_config = GenerationConfig(decoder_start_token_id=start_id)
    return Checkpoint(
        model=model,
        tokenizer=tokenizer,
        defaults=generation_settings.sampling_defaults(generation),
        end_ids=generation_settings.end_token_ids(tokenizer, model_config, generation),
        context_tokens=context,
        vocabulary_rows=model.config.get_text_config(decoder=True).vocab_size,
        decoder_start_id=start_id,
    )


def _load_model(source: Source, model_config: Any, config: Config, options: dict[str, Any]) -> Any:
    devices = placement.device_map(config.device)
    # sdpa drops the attention softcap.
    softcapped = getattr(model_config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    loader: Any = AutoModelForSeq2SeqLM if model_config.is_encoder_decoder else AutoModelForCausalLM
    model, report = loader.from_pretrained(
        source.location,
        dtype=placement.load_dtype(config.dtype, model_config.dtype, devices),
        device_map=devices,
        attn_implementation="eager" if softcapped else None,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers.
        raise StartupError(f"{config.model!r} lacks {len(missing)} of its tensors, such as {missing[0]}")
    return model.eval().requires_grad_(False)
