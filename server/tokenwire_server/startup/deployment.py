"""Loads everything that a Config names."""

import gc
import logging

import torch

from tokenwire_server.api.errors import LoadError, RequestError, StartupError
from tokenwire_server.api.reply import ModelInfo
from tokenwire_server.config.resources import available_memory, compute_threads, return_freed_memory
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.backend import Backend
from tokenwire_server.engine.waiting import Submitted
from tokenwire_server.serving.catalog import Catalog
from tokenwire_server.serving.preparer import Policy
from tokenwire_server.serving.service import Deployment
from tokenwire_server.startup.adapter_loader import Policies
from tokenwire_server.startup.selection import Started, start_backend

log = logging.getLogger(__name__)

_MOST_QUEUED = 256
# A waiting prompt is held as a message and as text, and as a list of up to a token for each 16 of its bytes.
_COPIES_OF_A_PROMPT = 6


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
        _warm_up(started.backend, catalog.policy(""))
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


def _warm_up(backend: Backend, policy: Policy) -> None:
    """The first request pays for lazy imports and buffers, and shows a model that cannot answer at all."""
    try:
        Submitted(backend, policy.warm_up_job).reply()
    except RequestError as error:
        raise StartupError(f"the model cannot answer: {error}") from None


def _queue_that_fits(policy: Policy) -> int:
    """As many of the largest prompts as fit in a quarter of the free memory."""
    return min(_MOST_QUEUED, available_memory() // 4 // (_COPIES_OF_A_PROMPT * policy.prompts.max_bytes))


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
        max_queued=_queue_that_fits(policy) if config.max_queued is None else config.max_queued,
        max_prompt_bytes=policy.prompts.max_bytes,
        max_prompt_token_ids=policy.prompts.max_token_ids,
    )
