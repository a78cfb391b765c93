"""Backend selection: the native runner, else the torch runner, else `generate` or padded batches."""

import gc
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tokenwire_server.api.errors import StartupError
from tokenwire_server.api.reply import Execution
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.backend import Backend
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.cache.window import WindowCache
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.hf.backends.generate import GenerateBackend, ModelWrapper
from tokenwire_server.hf.checkpoint import Checkpoint, ModelMetadata, load_checkpoint
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.hf.mapped_weights import unmap_weights
from tokenwire_server.hf.quantized import packed_tensor
from tokenwire_server.models import gpu, placement, rope
from tokenwire_server.runners.cpu import quantizer
from tokenwire_server.runners.torch import runner as torch_runner
from tokenwire_server.serving.prepare.sampling_defaults import SamplingDefaults
from tokenwire_server.startup.capacity import log_capacity
from tokenwire_server.startup.gpu.dtype import use_float16_if_safe
from tokenwire_server.startup.gpu.runner import build_on_gpu
from tokenwire_server.startup.pooling import check_settings, start_padded
from tokenwire_server.startup.runners import (
    AdapterHost,
    VerifiedRunner,
    build_native,
    build_torch,
    cause_of,
    check_native,
    prepared,
)

log = logging.getLogger(__name__)

# More `generate` threads add no throughput; a few keep one long reply from holding up all others.
_GENERATE_RUNNING = 4
# `generate` scores a prompt in one pass, which holds a row of logits for every token.
_GENERATE_SCORED_LOGITS = 2**29


@dataclass(frozen=True)
class StartedBackend:
    """A running backend, with what the service needs to know about it."""

    backend: Backend
    execution: Execution
    metadata: ModelMetadata
    host: AdapterHost
    served_adapter: Any


def start_backend(config: Config) -> StartedBackend:
    refusals: list[str] = []
    runners = [name for name in _RUNNERS if config.backend != "generate" and config.runner in ("auto", name)]
    checkpoint = load_checkpoint(config, quantizer.quantize if "native" in runners else None)
    placement.log_faster_dtype(checkpoint.model, config.dtype)
    if pooling := checkpoint.metadata.pooling:
        check_settings(config, pooling.task)
    if runners and (cause := _why_not_batching(checkpoint) or _why_beams(checkpoint, config)):
        runners, refusals = [], [f"not {'on a runner' if pooling else 'batching'}, because {cause}"]
        if checkpoint.is_native_only:
            del checkpoint
            checkpoint = _load_again(config)
    for name in runners:
        if config.draft_model and name != "native":
            break
        check, verify = _RUNNERS[name]
        touched = False
        try:
            check(checkpoint.model)
            touched = True
            verified = verify(checkpoint, config)
        except StartupError:
            raise
        except Exception as error:  # an unusual model breaks a runner in its own way
            refusals.append(f"not the {name} runner, because {cause_of(error)}")
        else:
            return _start_batching(checkpoint, config, name, verified, refusals)
        if touched:  # the attempt has changed or used up the model
            log.warning("%s", refusals[-1])
        if touched or checkpoint.is_native_only:
            del checkpoint
            checkpoint = _load_again(config)
    if config.draft_model:
        raise StartupError(f"--draft-model needs the native runner: {'; '.join(refusals)}")
    if config.needs_batching:
        raise StartupError(f"the flags need the batching backend, but it cannot run: {'; '.join(refusals)}")
    if pooling:
        backend, execution = start_padded(checkpoint, config, refusals)
        host = backend.model
        return StartedBackend(backend, execution, checkpoint.metadata, host, prepared(host, checkpoint))
    return _start_generate(checkpoint, config, refusals)


def _load_again(config: Config) -> Checkpoint:
    gc.collect()
    torch.cuda.empty_cache()  # or the old copy would count as used
    return load_checkpoint(config)


def _why_not_batching(checkpoint: Checkpoint) -> str | None:
    if checkpoint.model.config.is_encoder_decoder:
        return "the model has an encoder"
    pooling = checkpoint.metadata.pooling
    if pooling and not (pooling.reads_logits or getattr(checkpoint.model, "gives_hidden_states", False)):
        return checkpoint.needs_peft or "the model is not a plain decoder"
    config, context = checkpoint.model.config, checkpoint.metadata.context_tokens
    if rope.changes_within(config, context) and not rope.recompute_after(config):
        return "the model's rope changes with length (a lower --max-context avoids that)"
    return checkpoint.needs_peft


def _why_beams(checkpoint: Checkpoint, config: Config) -> str | None:
    generation = checkpoint.metadata.generation
    beams = SamplingDefaults(generation.sampling, generation.rules, config).sampling.num_beams
    return f"num_beams is {beams}" if beams > 1 else None


def _build_torch(checkpoint: Checkpoint, config: Config) -> VerifiedRunner:
    if not gpu.is_gpu(checkpoint.model.device):
        return build_torch(checkpoint, config)
    use_float16_if_safe(checkpoint, config.dtype)
    return build_on_gpu(checkpoint, config)


# Fastest first. Each has a check that leaves the model alone, and a builder that does not.
_RUNNERS: dict[str, tuple[Callable[[Any], None], Callable[[Checkpoint, Config], VerifiedRunner]]] = {
    "native": (check_native, build_native),
    "torch": (torch_runner.check_supported, _build_torch),
}


def _start_batching(
    checkpoint: Checkpoint, config: Config, name: str, verified: VerifiedRunner, refusals: list[str]
) -> StartedBackend:
    runner, capacity = verified.runner, verified.capacity
    log_capacity(capacity, runner.cache_spec)
    choice = f"batching on the {verified.title}, which matches the stock model"
    execution = Execution(
        backend="batching",
        runner=name,
        instruction_set=verified.instruction_set,
        reason="; ".join([choice, *verified.fallbacks, *refusals]),
        device=placement.device_names(checkpoint.model),
        dtype=placement.dtype_name(checkpoint.model.dtype),
        context_tokens=capacity.context_tokens,
        max_running=capacity.max_running,
        max_prompt_logprobs=0 if checkpoint.metadata.pooling else capacity.context_tokens,
    )
    # Only there do a draft's rows leave every bit of the answer as it was.
    speculate = config.speculation == "auto" and name == "native"
    if speculate and capacity.state_count:
        log.info("speculation is off, because a wrong guess cannot be taken out of a recurrent state")
        speculate = False
    windows = None
    if capacity.window_count:
        windows = WindowCache(capacity.window_count, runner.cache_spec.window, capacity.step_tokens)
    rope_switch = rope.recompute_after(checkpoint.model.config)
    cache = KVCache(capacity.block_count, rope_switch, capacity.state_count, windows)
    scheduler = Scheduler(cache, capacity.max_running, capacity.step_tokens, speculate, verified.draft_model)
    # Without graphs the host is busy launching for most of a step, and running ahead would gain nothing.
    overlap = isinstance(runner, torch_runner.TorchRunner) and runner.graphs is not None
    engine = Engine(runner, scheduler, partial(gpu.check_usable, verified.gpus), overlap)
    engine.start()
    return StartedBackend(engine, execution, checkpoint.metadata, runner, verified.served_adapter)


def _start_generate(checkpoint: Checkpoint, config: Config, refusals: list[str]) -> StartedBackend:
    model, metadata = checkpoint.model, checkpoint.metadata
    context = metadata.context_tokens
    placement.avoid_float16(model, config.dtype)
    packed_tensor.dequantize(model)
    unmap_weights(model)
    # These keep a request's state in their modules, where another thread would overwrite it.
    rope_changes = rope.changes_within(model.config, context)
    stateful = checkpoint.needs_peft or rope_changes or metadata.model_type == "recurrent_gemma"
    if stateful and (config.max_running or 1) > 1:
        raise StartupError("--max-running must be 1: this model keeps state that requests cannot share")
    scorable = min(context, _GENERATE_SCORED_LOGITS // metadata.vocabulary_rows)
    execution = Execution(
        backend="generate",
        reason="; ".join(["transformers' generate", *(refusals or ["--backend asks for it"])]),
        device=placement.device_names(model),
        dtype=placement.dtype_name(model.dtype),
        context_tokens=context,
        max_running=config.max_running or (1 if stateful else _GENERATE_RUNNING),
        max_prompt_logprobs=0 if model.config.is_encoder_decoder else scorable,
    )
    hooks = AdapterHooks(model)
    has_quota = execution.device == "cpu" and torch.get_num_threads() < (os.cpu_count() or 1)
    wrapper = ModelWrapper(model, metadata.tokenizer, hooks, take_turns=has_quota, reset_rope=rope_changes)
    backend = GenerateBackend(wrapper, execution.max_running)
    return StartedBackend(backend, execution, metadata, hooks, prepared(hooks, checkpoint))
