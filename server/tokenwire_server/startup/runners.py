"""Builds each runner from a loaded model, and compares it with transformers."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from tokenwire_server.api.errors import StartupError, UnsupportedError
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import Runner
from tokenwire_server.engine.speculation.draft_model import DraftModel
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.hf.mapped_weights import unmap_weights
from tokenwire_server.hf.quantized import packed_tensor
from tokenwire_server.models import placement
from tokenwire_server.models.families import describe
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates
from tokenwire_server.models.spec import GatedDelta, Router
from tokenwire_server.runners.cpu import build
from tokenwire_server.runners.cpu import runner as native
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.capacity import Capacity, plan_capacity
from tokenwire_server.startup.comparison import Comparison, Expected, expect
from tokenwire_server.startup.draft import load_draft
from tokenwire_server.startup.expert_reference import NativeExperts
from tokenwire_server.startup.passed_comparisons import PassedComparison

log = logging.getLogger(__name__)

# In some models rounding can move a few rows far: a router's near-tie picks another expert, and a gated
# delta head norms a result that may be near zero.
_UNSTABLE_QUANTILE = 0.75


class AdapterHost(Protocol):
    """What applies adapters: a runner, or the hooks on the model that `generate` runs."""

    def layers(self) -> dict[str, BaseLayer]:
        """The linear layers that an adapter may change, by path."""

    def prepare(self, updates: Updates) -> Any:
        """An adapter's weights in the form that this path computes with."""


class _HostingRunner(Runner, AdapterHost, Protocol): ...


@dataclass(frozen=True)
class VerifiedRunner:
    """A runner that has matched the stock model, with its cache allocated."""

    runner: _HostingRunner
    title: str
    capacity: Capacity
    served_adapter: Any
    instruction_set: str = ""
    gpus: Collection[torch.device] = ()
    fallbacks: Sequence[str] = ()  # what would have been faster, and why it is not used
    draft_model: DraftModel | None = None


def cause_of(error: Exception) -> str:
    """Why a runner failed, in one line. The traceback goes to the debug log."""
    log.debug("a runner failed", exc_info=error)
    return str(error) if isinstance(error, UnsupportedError) else f"it raised {error!r:.200}"


def prepared(host: AdapterHost, checkpoint: Checkpoint) -> Any:
    return host.prepare(checkpoint.updates) if checkpoint.updates else None


def expected_with(
    updates: Updates | None, checkpoint: Checkpoint, hooks: AdapterHooks, **options: bool
) -> Expected:
    metadata = checkpoint.metadata
    with hooks.applied_throughout(updates and hooks.prepare(updates)):
        expected = expect(checkpoint.model, metadata.tokenizer, metadata.context_tokens, **options)
    return replace(expected, quantile=_UNSTABLE_QUANTILE) if _is_unstable(checkpoint.model) else expected


def _is_unstable(model: Any) -> bool:
    with suppress(UnsupportedError):
        spec = describe(model)
        return any(spec.all(part) for part in (GatedDelta, Router))
    return any(path.endswith(".experts") for path, _ in model.named_modules())


def check_native(model: Any) -> None:
    native.check_supported(model)
    build.library_path(build.best_flags())


def build_native(checkpoint: Checkpoint, config: Config) -> VerifiedRunner:
    model, context = checkpoint.model, checkpoint.metadata.context_tokens
    int8_head = config.quantize != "auto" and model.dtype != torch.float32
    kind = config.quantize.removeprefix("auto")
    spec = native.check_supported(model, kind)
    instruction_set = build.runnable_instruction_sets()[0]
    flags, threads = build.INSTRUCTION_SETS[instruction_set], torch.get_num_threads()
    passed, expected = PassedComparison(checkpoint, spec, build.library_path(flags).name), None
    if passed.exists():
        log.info("the native runner matched the stock model at an earlier start, and is not compared again")
    else:
        hooks = AdapterHooks(model)
        with NativeExperts(model, kind, widen=True):
            expected = expected_with(checkpoint.updates, checkpoint, hooks, widen=True, int8_head=int8_head)
    runner = native.NativeRunner(
        model, context, threads, flags, consume=True, int8_head=int8_head, quantize_experts=kind
    )
    if config.draft_model and runner.cache_spec.state_bytes:
        raise StartupError(
            "--draft-model cannot serve a hybrid: a wrong guess cannot be taken out of its state"
        )
    draft = load_draft(config, checkpoint.metadata) if config.draft_model else None
    draft_bytes = draft.runner.cache_spec.block_bytes if draft else 0
    capacity, adapter = _compare_and_allocate(runner, expected, checkpoint, config, draft_bytes)
    if expected:
        passed.save()
    draft_model = draft.beside(runner, capacity.block_count) if draft else None
    title = f"{instruction_set} native runner"
    return VerifiedRunner(runner, title, capacity, adapter, instruction_set, draft_model=draft_model)


def build_torch(checkpoint: Checkpoint, config: Config) -> VerifiedRunner:
    placement.avoid_float16(checkpoint.model, config.dtype)
    packed_tensor.dequantize(checkpoint.model)
    unmap_weights(checkpoint.model)
    hooks = AdapterHooks(checkpoint.model)
    expected = expected_with(checkpoint.updates, checkpoint, hooks)
    runner = TorchRunner(checkpoint.model, hooks)
    return VerifiedRunner(
        runner, "torch runner", *_compare_and_allocate(runner, expected, checkpoint, config)
    )


def _compare_and_allocate(
    runner: _HostingRunner,
    expected: Expected | None,
    checkpoint: Checkpoint,
    config: Config,
    draft_bytes: int = 0,
) -> tuple[Capacity, Any]:
    """`draft_bytes` is what a draft model adds to each block."""
    adapter = prepared(runner, checkpoint)
    if expected:
        Comparison((expected, adapter), (expected.shortened(), adapter)).check(runner)
    cache_spec = replace(runner.cache_spec, full_bytes=runner.cache_spec.full_bytes + draft_bytes)
    capacity = plan_capacity(config, cache_spec, checkpoint.metadata.context_tokens)
    runner.allocate(capacity.block_count, capacity.state_count, capacity.window_count)
    return capacity, adapter
