"""Loads everything that a Config names."""

import gc
import logging

import torch

from tokenwire_server.api.errors import LoadError, RequestError, StartupError
from tokenwire_server.api.prefill import PoolRequest
from tokenwire_server.api.reply import ModelInfo
from tokenwire_server.api.request import Envelope, Truncation
from tokenwire_server.config.resources import (
    available_memory,
    compute_threads,
    end_compute_threads,
    return_freed_memory,
)
from tokenwire_server.config.settings import MOST_DEFAULT_QUEUED, Config
from tokenwire_server.engine.backend import Backend
from tokenwire_server.engine.blocking_job import BlockingJob
from tokenwire_server.serving.adapter_registry import AdapterRegistry, Deployment
from tokenwire_server.serving.prepare.generate import RequestPreparer
from tokenwire_server.serving.prepare.pool import prepare_pooling, sample_input
from tokenwire_server.startup.adapter_loader import AdapterLoader
from tokenwire_server.startup.selection import StartedBackend, start_backend
from tokenwire_server.startup.succession import Succession

log = logging.getLogger(__name__)

# A waiting prompt is held as a message and as text, and as a list of up to a token for each 16 of its bytes.
_COPIES_OF_A_PROMPT = 6


def deploy(config: Config) -> Deployment:
    torch.set_num_threads(config.threads or compute_threads())
    started = start_backend(config)
    gc.collect()  # frees any transformers model that a runner has replaced
    return_freed_memory()
    try:
        started.metadata.stamps.check_unchanged()
        loader = AdapterLoader(started, config)
        registry = AdapterRegistry(loader.served, loader.read_adapter, config, loader.base)
        if config.predecessor:
            registry.take_over(config.predecessor)
        for name, source in () if config.predecessor else config.adapter:
            try:
                registry.load(name, source)
            except LoadError as error:
                raise LoadError(f"--adapter {name}: {error}") from None
        end_compute_threads()
        _warm_up(started.backend, registry.preparer(""))
        info = _info(started, registry.preparer(""), config)
        succession = Succession(config, started.metadata, info, registry, started.ranks)
        changes = succession.changes()
    except BaseException:
        started.backend.close()
        raise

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
    return Deployment(registry, started.backend, info, succession.successor_config, changes)


def _warm_up(backend: Backend, preparer: RequestPreparer) -> None:
    """The first request pays for lazy imports and buffers, and shows a model that cannot answer at all."""
    try:
        if preparer.pooling:
            inputs = [sample_input(preparer.pooling, "Hi")]
            request = PoolRequest(Envelope("warm-up"), inputs, Truncation.KEEP_START, prompt_name="")
            prepare_pooling(preparer, request).wait(backend)
        else:
            BlockingJob(backend, preparer.warm_up_job).reply()
    except RequestError as error:
        raise StartupError(f"the model cannot answer: {error}") from None


def _queue_that_fits(preparer: RequestPreparer) -> int:
    """As many of the largest prompts as fit in a quarter of the free memory."""
    fitting = available_memory() // 4 // (_COPIES_OF_A_PROMPT * preparer.prompts.max_bytes)
    return min(MOST_DEFAULT_QUEUED, fitting)


def _info(started: StartedBackend, preparer: RequestPreparer, config: Config) -> ModelInfo:
    metadata = started.metadata
    return ModelInfo(
        model=config.model,
        model_type=metadata.model_type,
        encoder_decoder=metadata.decoder_start_id is not None,
        vocab_size=preparer.vocabulary.size,
        eos_token_ids=sorted(preparer.vocabulary.end_ids),
        has_chat_template=preparer.prompts.template.exists,
        supports_thinking=preparer.reply_format.supports_thinking,
        supports_tools=preparer.reply_format.tools.supported,
        execution=started.execution,
        base_model=metadata.sources.weights.location if metadata.sources.adapter else "",
        fingerprint=preparer.fingerprint,
        quantization=metadata.quantization,
        default_sampling=preparer.default_sampling,
        default_output=preparer.default_output,
        default_truncation=preparer.default_truncation,
        fixed=list(config.fixed.by_field()),
        max_queued=_queue_that_fits(preparer) if config.max_queued is None else config.max_queued,
        max_prompt_bytes=preparer.prompts.max_bytes,
        max_prompt_token_ids=preparer.prompts.max_token_ids,
        pooling=preparer.pooling,
    )
