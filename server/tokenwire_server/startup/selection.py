"""Backend selection: the native runner, else the torch runner, else `generate` or a pass for each input."""

import gc
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tokenwire_server.api.errors import StartupError, UnsupportedError, cause_of
from tokenwire_server.api.reply import Execution
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.backend import Backend
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.cache.window import WindowCache
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.engine.speculation import step_cost
from tokenwire_server.engine.speculation.drafter import Drafter
from tokenwire_server.hf import placed
from tokenwire_server.hf.backends.generate import GenerateBackend, ModelWrapper
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.models import gpu, placement, rope
from tokenwire_server.runners.cpu.runner import NativeRunner
from tokenwire_server.runners.torch import runner as torch_runner
from tokenwire_server.runners.torch.parallel.followers import ALONE, Followers
from tokenwire_server.serving.prepare.sampling_defaults import SamplingDefaults
from tokenwire_server.startup.candidates import Candidate, candidate_of
from tokenwire_server.startup.capacity import log_capacity
from tokenwire_server.startup.encoder_decoder import build_encoder_decoder, check_encoder_decoder
from tokenwire_server.startup.gpu.runner import build_on_gpu
from tokenwire_server.startup.parallel.candidate import ShardedCandidate
from tokenwire_server.startup.pooling import check_settings, start_passes
from tokenwire_server.startup.runners import (
    AdapterHost,
    VerifiedRunner,
    build_native,
    build_torch,
    check_native,
    check_torch,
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
    host: AdapterHost | None  # None only if the server takes no named adapters
    served_adapter: Any
    ranks: int = 1


def start_backend(config: Config) -> StartedBackend:
    refusals: list[str] = []
    checkpoint = Checkpoint(config)
    if checkpoint.ranks > 1:
        try:
            return _start_sharded(checkpoint, config)
        except Exception as error:
            if config.tensor_parallel:
                raise StartupError(f"--tensor-parallel {checkpoint.ranks}: {cause_of(error)}") from error
            log.warning("the cards take turns, with no tensor parallelism, because %s", cause_of(error))
        gc.collect()
        torch.cuda.empty_cache()
        checkpoint = Checkpoint(replace(config, tensor_parallel=1))
    builders = _RUNNERS if checkpoint.metadata.decoder_start_id is None else _ENCODER_DECODER_RUNNERS
    runners = [name for name in builders if config.backend != "generate" and config.runner in ("auto", name)]
    placement.log_faster_dtype(config.dtype, checkpoint.dtype, checkpoint.devices)
    if pooling := checkpoint.metadata.pooling:
        check_settings(config, pooling.task)
    if runners and (cause := _why_not_batching(checkpoint) or _why_beams(checkpoint, config)):
        runners, refusals = [], [f"not {'on a runner' if pooling else 'batching'}, because {cause}"]
    for name in runners:
        if config.draft_model and name != "native":
            break
        check, verify = builders[name]
        was_built = False
        try:
            check(checkpoint)
            was_built = True
            verified = verify(checkpoint, config)
        except StartupError:
            raise
        except Exception as error:  # an unusual model breaks a runner in its own way
            refusals.append(f"not the {name} runner, because {cause_of(error)}")
        else:
            return _start_batching(checkpoint, config, name, verified, refusals)
        if was_built:
            log.warning("%s", refusals[-1])
    if config.draft_model:
        raise StartupError(f"--draft-model needs the native runner: {'; '.join(refusals)}")
    if config.needs_batching:
        raise StartupError(f"the flags need the batching backend, but it cannot run: {'; '.join(refusals)}")
    model = checkpoint.take_model()
    placed.settle(model, placement.computing_dtype(config.dtype, checkpoint.dtype, checkpoint.devices))
    if pooling:
        backend, execution, host, served_adapter = start_passes(model, checkpoint, config, refusals)
        return StartedBackend(backend, execution, checkpoint.metadata, host, served_adapter)
    return _start_generate(model, checkpoint, config, refusals)


def _why_not_batching(checkpoint: Checkpoint) -> str | None:
    config, metadata = checkpoint.model_config, checkpoint.metadata
    if config.is_encoder_decoder:
        return "the model has an encoder" if metadata.pooling else checkpoint.needs_peft
    if metadata.pooling and not (metadata.pooling.reads_logits or metadata.is_headless_decoder):
        return checkpoint.needs_peft or "the model is not a plain decoder"
    if rope.changes_within(config, metadata.context_tokens) and not rope.recompute_after(config):
        return "the model's rope changes with length (a lower --max-context avoids that)"
    return checkpoint.needs_peft


def _why_beams(checkpoint: Checkpoint, config: Config) -> str | None:
    generation = checkpoint.metadata.generation
    beams = SamplingDefaults(generation.sampling, generation.rules, config).sampling.num_beams
    return f"num_beams is {beams}" if beams > 1 and checkpoint.metadata.decoder_start_id is None else None


def _build_torch(
    checkpoint: Checkpoint, config: Config, candidate: Candidate | None = None
) -> VerifiedRunner:
    build = build_on_gpu if any(map(gpu.is_gpu, checkpoint.devices)) else build_torch
    return build(candidate or candidate_of(checkpoint), config)


def _start_sharded(checkpoint: Checkpoint, config: Config) -> StartedBackend:
    if cause := _why_not_batching(checkpoint) or _why_beams(checkpoint, config):
        raise UnsupportedError(cause)
    if config.draft_model:
        raise UnsupportedError("--draft-model needs the native runner")
    if pooling := checkpoint.metadata.pooling:
        check_settings(config, pooling.task)
    devices = placement.rank_devices(next(iter(checkpoint.devices)), checkpoint.ranks)
    candidate = ShardedCandidate(checkpoint, devices)
    try:
        candidate.open_ranks(config)
        verified = _build_torch(checkpoint, config, candidate)
        verified = replace(verified, title=f"{verified.title} in {len(devices)} ranks")
        started = _start_batching(checkpoint, config, "torch", verified, [], candidate.followers)
    except BaseException:
        candidate.followers.close()
        raise
    execution = replace(started.execution, device=placement.device_names({*devices}))
    return replace(started, execution=execution, ranks=len(devices))


# Fastest first. Each has a check that reads no weights, and a builder.
_RUNNERS: dict[str, tuple[Callable[[Checkpoint], None], Callable[[Checkpoint, Config], VerifiedRunner]]] = {
    "native": (check_native, build_native),
    "torch": (check_torch, _build_torch),
}
_ENCODER_DECODER_RUNNERS = _RUNNERS | {"torch": (check_encoder_decoder, build_encoder_decoder)}


def _start_batching(
    checkpoint: Checkpoint,
    config: Config,
    name: str,
    verified: VerifiedRunner,
    refusals: list[str],
    followers: Followers = ALONE,
) -> StartedBackend:
    runner, capacity = verified.runner, verified.capacity
    log_capacity(capacity, runner.cache_spec)
    choice = f"batching on the {verified.title}, which matches transformers"
    is_causal_lm = not (checkpoint.metadata.pooling or checkpoint.model_config.is_encoder_decoder)
    execution = Execution(
        backend="batching",
        runner=name,
        instruction_set=verified.instruction_set,
        reason="; ".join([choice, *verified.fallbacks, *refusals]),
        device=placement.device_names(checkpoint.devices),
        dtype=placement.dtype_name(verified.dtype),
        context_tokens=capacity.context_tokens,
        max_running=capacity.max_running,
        max_prompt_logprobs=capacity.context_tokens if is_causal_lm else 0,
    )
    drafter = None
    if config.speculation == "auto" and is_causal_lm:
        cost = step_cost.GPU if verified.gpus else step_cost.CPU
        drafter = Drafter(cost, *filter(None, [verified.draft_model]))
    windows = None
    if capacity.window_count:
        windows = WindowCache(capacity.window_count, runner.cache_spec.window, capacity.span_tokens)
    rope_switch = rope.recompute_after(checkpoint.model_config)
    # Only on a CPU are a partial hit's few tokens worth a copy.
    copy_block = runner.copy_block if isinstance(runner, NativeRunner) else None
    cache = KVCache(capacity.block_count, rope_switch, capacity.state_count, windows, copy_block)
    scheduler = Scheduler(
        cache, capacity.max_running, capacity.step_tokens, drafter, capacity.draft_step_tokens
    )
    # Without graphs the host is busy launching for most of a step, and running ahead would gain nothing.
    overlap = isinstance(runner, torch_runner.TorchRunner) and runner.graphs is not None
    engine = Engine(runner, scheduler, partial(gpu.check_usable, verified.gpus), overlap, followers)
    engine.start()
    return StartedBackend(engine, execution, checkpoint.metadata, runner, verified.served_adapter)


def _start_generate(
    model: Any, checkpoint: Checkpoint, config: Config, refusals: list[str]
) -> StartedBackend:
    metadata, context = checkpoint.metadata, checkpoint.metadata.context_tokens
    # peft's other methods, dynamic rope and RecurrentGemma keep a request's state in their modules,
    # where another thread would overwrite it.
    rope_changes = rope.changes_within(model.config, context)
    stateful = checkpoint.needs_peft or rope_changes or metadata.model_type == "recurrent_gemma"
    if stateful and (config.max_running or 1) > 1:
        raise StartupError("--max-running must be 1: this model keeps state that requests cannot share")
    scorable = min(context, _GENERATE_SCORED_LOGITS // metadata.vocabulary_rows)
    execution = Execution(
        backend="generate",
        reason="; ".join(["transformers' generate", *(refusals or ["--backend asks for it"])]),
        device=placement.device_names(checkpoint.devices),
        dtype=placement.dtype_name(model.dtype),
        context_tokens=context,
        max_running=config.max_running or (1 if stateful else _GENERATE_RUNNING),
        max_prompt_logprobs=0 if model.config.is_encoder_decoder else scorable,
    )
    hooks = AdapterHooks(model)
    has_quota = execution.device == "cpu" and torch.get_num_threads() < (os.cpu_count() or 1)
    wrapper = ModelWrapper(model, metadata.tokenizer, hooks, take_turns=has_quota, reset_rope=rope_changes)
    backend = GenerateBackend(wrapper, execution.max_running)
    return StartedBackend(backend, execution, metadata, hooks, prepared(hooks, checkpoint.updates))
