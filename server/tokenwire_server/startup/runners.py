"""Builds each runner from a checkpoint, and compares it with transformers."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from tokenwire_server.api.errors import StartupError, UnsupportedError
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import Runner
from tokenwire_server.engine.speculation.draft_model import DraftModel
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.models import placement
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates
from tokenwire_server.models.weights import int4
from tokenwire_server.runners.cpu import build
from tokenwire_server.runners.cpu import runner as native
from tokenwire_server.runners.cpu.mtp import NativeHead
from tokenwire_server.runners.torch.mtp import TorchHead
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.candidates import Candidate, SpecCandidate
from tokenwire_server.startup.capacity import Capacity, plan_capacity
from tokenwire_server.startup.comparison import Comparison, Expected
from tokenwire_server.startup.draft import Draft, load_draft, load_head
from tokenwire_server.startup.passed_comparisons import PassedComparison

log = logging.getLogger(__name__)


class AdapterHost(Protocol):
    """What applies adapters: a runner, or the hooks on the model that `generate` runs."""

    def layers(self) -> dict[str, BaseLayer]:
        """The linear layers that an adapter may change, by path."""

    def prepare(self, updates: Updates) -> Any:
        """An adapter's weights in the form that this path computes with."""


class _HostingRunner(Runner, AdapterHost, Protocol): ...


@dataclass(frozen=True)
class VerifiedRunner:
    """A runner that has matched transformers, with its cache allocated."""

    runner: _HostingRunner
    title: str
    dtype: torch.dtype
    capacity: Capacity
    served_adapter: Any
    instruction_set: str = ""
    gpus: Collection[torch.device] = ()
    fallbacks: Sequence[str] = ()  # what would have been faster, and why it is not used
    draft_model: DraftModel | None = None


def prepared(host: AdapterHost, updates: Updates | None) -> Any:
    return host.prepare(updates) if updates else None


def build_compared(
    candidate: Candidate,
    new_runner: Callable[[bool], TorchRunner],
    adapters: Sequence[Updates | None],
    expected: Sequence[Expected],
) -> tuple[TorchRunner, list[Any]]:
    """The whole model's torch runner and its form of the adapters, once its compared layers have matched.

    `new_runner` is told whether to take the whole model. There are two `expected`, for the first adapter and
    for the last.
    """
    runner = new_runner(False)
    placed = [prepared(runner, candidate.compared(updates)) for updates in adapters]
    Comparison((expected[0], placed[0]), (expected[1], placed[-1])).check(runner)
    if candidate.is_sampled:
        del runner, placed
        candidate.release()
        runner = new_runner(True)
        placed = [prepared(runner, updates) for updates in adapters]
    return runner, placed


def check_native(checkpoint: Checkpoint) -> None:
    if not checkpoint.spec:
        raise UnsupportedError(checkpoint.why_no_spec)
    native.check_supported(checkpoint.spec, checkpoint.devices)
    build.library_path(build.best_flags())


def build_native(checkpoint: Checkpoint, config: Config) -> VerifiedRunner:
    candidate, metadata, updates = SpecCandidate(checkpoint), checkpoint.metadata, checkpoint.updates
    is_16_bit, kind = checkpoint.dtype != torch.float32, config.quantize.removeprefix("auto")
    instruction_set = build.runnable_instruction_sets()[0]
    flags, threads = build.INSTRUCTION_SETS[instruction_set], torch.get_num_threads()
    passed, expected = PassedComparison(checkpoint, build.library_path(flags).name), None
    if passed.exists():
        log.info("the native runner matched transformers at an earlier start, and is not compared again")
    else:
        # The runner rounds the inputs of int4 and int8 layers to 8 bits.
        is_coarse = is_16_bit and (bool(kind) or metadata.quantization in ("int8", int4.KIND))
        (expected,) = candidate.expected([updates], is_coarse, as_native=kind)
    candidate.release()
    spec, weights, int8_head = candidate.spec(whole=True), candidate.weights, is_16_bit and bool(kind)
    runner = native.NativeRunner(
        spec, weights, metadata.context_tokens, threads, flags, int8_head, kind, metadata.calibration
    )
    adapter = prepared(runner, updates)
    if expected:
        sample = runner.with_spec(candidate.spec(whole=False), weights)
        Comparison((expected, adapter), (expected.shortened(), adapter)).check(sample)
        passed.save()
    if config.draft_model:
        draft: Draft | None = load_draft(config, metadata)
    else:
        draft = load_head(config, checkpoint, checkpoint.dtype, partial(NativeHead, runner))
    capacity, draft = allocate(runner, draft, config, metadata.context_tokens, metadata)
    draft_model = draft.timed_beside(runner, adapter) if draft else None
    title = f"{instruction_set} native runner"
    return VerifiedRunner(
        runner, title, checkpoint.dtype, capacity, adapter, instruction_set, draft_model=draft_model
    )


def check_torch(checkpoint: Checkpoint) -> None:
    if checkpoint.why_not_batched:
        raise UnsupportedError(checkpoint.why_not_batched)


def build_torch(candidate: Candidate, config: Config) -> VerifiedRunner:
    """In plain torch, for a device without our kernels."""
    checkpoint, updates = candidate.checkpoint, candidate.checkpoint.updates
    candidate.cast(placement.computing_dtype(config.dtype, checkpoint.dtype, checkpoint.devices))
    # bitsandbytes' 8-bit layers round their inputs too.
    (expected,) = candidate.expected([updates], is_coarse=checkpoint.metadata.quantization == "int8")
    runner, (adapter,) = build_compared(
        candidate,
        partial(candidate.new_runner, False),
        [updates],
        [expected, expected.shortened()],
    )
    metadata = checkpoint.metadata
    draft = load_head(config, checkpoint, candidate.dtype, partial(TorchHead, runner))
    capacity, draft = allocate(runner, draft, config, metadata.context_tokens, metadata)
    draft_model = draft.timed_beside(runner, adapter) if draft else None
    return VerifiedRunner(runner, "torch runner", candidate.dtype, capacity, adapter, draft_model=draft_model)


def allocate(
    runner: Runner,
    draft: Draft | None,
    config: Config,
    context: int,
    metadata: ModelMetadata,
    gpu_room: int | None = None,
) -> tuple[Capacity, Draft | None]:
    """Give the runner and its draft their caches. A multi-token head that leaves no room is dropped."""
    spec = draft.added_to(runner.cache_spec) if draft else runner.cache_spec
    try:
        capacity = plan_capacity(config, spec, context, gpu_room, metadata.bidirectional_tokens)
    except StartupError:
        if not (draft and draft.is_head):
            raise
        log.warning("no drafts from the multi-token head, because the KV cache has no room for it")
        return allocate(runner, None, config, context, metadata, gpu_room)
    runner.allocate(capacity.block_count, capacity.state_count, capacity.window_count)
    if draft:
        draft.runner.allocate(capacity.block_count, 0)
    return capacity, draft
