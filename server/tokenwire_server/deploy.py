"""Loads the model and puts it on the fastest path that serves it right. Nothing else picks a backend."""

import gc
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch

from tokenwire_server.backends.backend import Backend
from tokenwire_server.backends.batching.batch import BLOCK_TOKENS, Runner
from tokenwire_server.backends.batching.blocks import BlockPool
from tokenwire_server.backends.batching.capacity import plan_capacity
from tokenwire_server.backends.batching.comparison import Comparison
from tokenwire_server.backends.batching.engine import Engine
from tokenwire_server.backends.batching.runners.native.build import (
    INSTRUCTION_SETS,
    runnable_instruction_sets,
)
from tokenwire_server.backends.batching.runners.native.runner import NativeRunner
from tokenwire_server.backends.batching.runners.stock.runner import TorchRunner, paged
from tokenwire_server.backends.batching.scheduler import Scheduler
from tokenwire_server.backends.generate import GenerateBackend, ModelWrapper
from tokenwire_server.config import Config
from tokenwire_server.decoding.policy import Policy
from tokenwire_server.decoding.vocabulary import Vocabulary
from tokenwire_server.errors import StartupError, UnsupportedError
from tokenwire_server.model import placement
from tokenwire_server.model.checkpoint import Checkpoint, load_checkpoint
from tokenwire_server.model.generation_settings import rope_changes_within
from tokenwire_server.reply import Execution, ModelInfo
from tokenwire_server.resources import compute_threads
from tokenwire_server.service import Deployment

log = logging.getLogger(__name__)

# More `generate` threads add no throughput; a few keep one long reply from holding up all others.
_GENERATE_RUNNING = 4
# `generate` scores a prompt in one pass, which holds a row of logits for every token.
_GENERATE_SCORED_LOGITS = 2**29


@dataclass(frozen=True)
class _Verified:
    """A runner that has matched the stock model."""

    name: str
    runner: Runner
    cache_devices: Collection[torch.device] = ()
    instruction_set: str = ""


def deploy(config: Config) -> Deployment:
    torch.set_num_threads(config.threads or compute_threads())
    deployment = _assemble(load_checkpoint(config), config)
    gc.collect()  # frees the stock model, if the native runner has replaced it
    execution = deployment.info.execution
    log.info(
        "serving %s in %s on %s with %d threads and a context of %d tokens: %s",
        deployment.info.model_type,
        execution.dtype,
        execution.device,
        torch.get_num_threads(),
        execution.context_tokens,
        execution.reason,
    )
    return deployment


def _assemble(checkpoint: Checkpoint, config: Config) -> Deployment:
    verified, refusals = _pick_runner(checkpoint, config)
    if verified:
        backend, execution = _start_batching(checkpoint, config, verified, refusals)
    else:
        backend, execution = _start_generate(checkpoint, config, refusals)
    vocabulary = Vocabulary(checkpoint.tokenizer, checkpoint.vocabulary_rows, checkpoint.end_ids)
    policy = Policy(
        checkpoint.tokenizer, vocabulary, checkpoint.defaults, execution, checkpoint.decoder_start_id
    )
    info = ModelInfo(
        model=config.model,
        model_type=checkpoint.model.config.model_type,
        encoder_decoder=checkpoint.model.config.is_encoder_decoder,
        vocab_size=vocabulary.size,
        eos_token_ids=sorted(vocabulary.end_ids),
        has_chat_template=policy.prompts.template.exists,
        execution=execution,
        default_sampling=checkpoint.defaults,
        max_queued=config.max_queued,
        max_prompt_bytes=policy.prompts.max_bytes,
        max_prompt_token_ids=policy.prompts.max_token_ids,
    )
    return Deployment(policy, backend, info)


def _pick_runner(checkpoint: Checkpoint, config: Config) -> tuple[_Verified | None, list[str]]:
    """The first allowed runner that works, and why those before it did not."""
    attempts: dict[str, Callable[[Checkpoint, Config], _Verified]] = {"native": _native, "torch": _torch}
    refusals: list[str] = []
    for name, attempt in attempts.items():
        if config.backend == "generate" or config.runner not in ("auto", name):
            continue
        try:
            _check_batchable(checkpoint)
            return attempt(checkpoint, config), refusals
        except Exception as error:  # an unusual model breaks a runner in its own way
            log.debug("the %s runner failed", name, exc_info=True)
            cause = str(error) if isinstance(error, UnsupportedError) else f"it raised {error!r:.200}"
            refusals.append(f"not the {name} runner, because {cause}")
    if config.needs_batching:
        raise StartupError(f"the flags need the batching backend, but it cannot run: {'; '.join(refusals)}")
    return None, refusals


def _check_batchable(checkpoint: Checkpoint) -> None:
    if checkpoint.model.config.is_encoder_decoder:
        raise UnsupportedError("the model has an encoder")
    if rope_changes_within(checkpoint.model.config, checkpoint.context_tokens):
        raise UnsupportedError("the model's rope changes with length (a lower --max-context avoids that)")


def _native(checkpoint: Checkpoint, config: Config) -> _Verified:
    model, context = checkpoint.model, checkpoint.context_tokens
    instruction_set = runnable_instruction_sets()[0]
    runner = NativeRunner(model, context, torch.get_num_threads(), INSTRUCTION_SETS[instruction_set])
    Comparison(model, checkpoint.tokenizer, context, widen=True).check(runner)
    return _Verified("native", runner, instruction_set=instruction_set)


def _torch(checkpoint: Checkpoint, config: Config) -> _Verified:
    model = checkpoint.model
    placement.avoid_float16(model, config.dtype)
    comparison = Comparison(model, checkpoint.tokenizer, checkpoint.context_tokens)
    with paged(model):
        runner = TorchRunner(model)
        comparison.check(runner)
    return _Verified("torch", runner, runner.cache_devices())


def _start_batching(
    checkpoint: Checkpoint, config: Config, verified: _Verified, refusals: list[str]
) -> tuple[Backend, Execution]:
    runner = verified.runner
    capacity = plan_capacity(config, runner.block_bytes, checkpoint.context_tokens, verified.cache_devices)
    runner.allocate(capacity.block_count)
    mebibytes = capacity.block_count * runner.block_bytes / 2**20
    log.info("the KV cache holds %d tokens in up to %.0f MiB", capacity.block_count * BLOCK_TOKENS, mebibytes)
    name = f"{verified.instruction_set} {verified.name}".strip()
    execution = Execution(
        backend="batching",
        runner=verified.name,
        instruction_set=verified.instruction_set,
        reason="; ".join([f"batching on the {name} runner, which matches the stock model", *refusals]),
        device=",".join(placement.devices_of(checkpoint.model)),
        dtype=placement.dtype_name(checkpoint.model.dtype),
        context_tokens=capacity.context_tokens,
        max_running=capacity.max_running,
        max_prompt_logprobs=capacity.context_tokens,
    )
    scheduler = Scheduler(BlockPool(capacity.block_count), capacity.max_running, capacity.step_tokens)
    return Engine(runner, scheduler), execution


def _start_generate(checkpoint: Checkpoint, config: Config, refusals: list[str]) -> tuple[Backend, Execution]:
    model, context = checkpoint.model, checkpoint.context_tokens
    placement.avoid_float16(model, config.dtype)
    # These keep a request's state in their modules, where another thread would overwrite it.
    stateful = rope_changes_within(model.config, context) or model.config.model_type == "recurrent_gemma"
    if stateful and (config.max_running or 1) > 1:
        raise StartupError("--max-running must be 1: this model keeps state that requests cannot share")
    scorable = min(context, _GENERATE_SCORED_LOGITS // checkpoint.vocabulary_rows)
    execution = Execution(
        backend="generate",
        reason="; ".join(["transformers' generate", *(refusals or ["--backend asks for it"])]),
        device=",".join(placement.devices_of(model)),
        dtype=placement.dtype_name(model.dtype),
        context_tokens=context,
        max_running=config.max_running or (1 if stateful else _GENERATE_RUNNING),
        max_prompt_logprobs=0 if model.config.is_encoder_decoder else scorable,
    )
    return GenerateBackend(ModelWrapper(model, checkpoint.tokenizer), execution.max_running), execution
