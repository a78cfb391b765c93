"""Loads everything that a Config names."""

import gc
import logging

import torch

from tokenwire_server.catalog import Catalog
from tokenwire_server.config.settings import Config
from tokenwire_server.decoding.policy import Policy
from tokenwire_server.deploy.paths import Started, start_backend
from tokenwire_server.deploy.policies import Policies
from tokenwire_server.errors import LoadError
from tokenwire_server.reply import ModelInfo
from tokenwire_server.resources import compute_threads, return_freed_memory
from tokenwire_server.service import Deployment

log = logging.getLogger(__name__)


def deploy(config: Config) -> Deployment:
    torch.set_num_threads(config.threads or compute_threads())
    started = start_backend(config)
    gc.collect()  # frees the stock model, if the native runner has replaced it
    return_freed_memory()
    try:
        policies = Policies(started, config)
        catalog = Catalog(policies.served(), policies.read_adapter, config)
        for name, source in config.adapter:
            try:
                catalog.load(name, source)
            except LoadError as error:
                raise LoadError(f"--adapter {name}: {error}") from None
    except BaseException:
        started.backend.close()
        raise

    info = _info(started, catalog.policy(""), config)
    execution = info.execution
    log.info(
        "serving %s in %s on %s with %d threads and a context of %d tokens: %s",
        info.model_type,
        info.precision,
        execution.device,
        torch.get_num_threads(),
        execution.context_tokens,
        execution.reason,
    )
    return Deployment(catalog, started.backend, info)


def _info(started: Started, policy: Policy, config: Config) -> ModelInfo:
    facts = started.facts
    return ModelInfo(
        model=config.model,
        model_type=facts.model_type,
        encoder_decoder=facts.decoder_start_id is not None,
        vocab_size=policy.vocabulary.size,
        eos_token_ids=sorted(policy.vocabulary.end_ids),
        has_chat_template=policy.prompts.template.exists,
        execution=started.execution,
        base_model=facts.layout.weights.location if facts.layout.adapter else "",
        quantization=facts.quantization,
        default_sampling=policy.default_sampling,
        default_output=policy.default_output,
        default_truncation=policy.default_truncation,
        fixed=list(config.fixed.by_field()),
        max_queued=config.max_queued,
        max_prompt_bytes=policy.prompts.max_bytes,
        max_prompt_token_ids=policy.prompts.max_token_ids,
    )
