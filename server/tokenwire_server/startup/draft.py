"""Loads the --draft-model, and times it beside the served model."""

import logging
import time
from dataclasses import dataclass

import torch

from tokenwire_server.api.errors import LoadError, StartupError, UnsupportedError
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import Batch, Runner, Span
from tokenwire_server.engine.speculation.draft_model import DraftModel
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.runners.cpu import build
from tokenwire_server.runners.cpu.runner import NativeRunner

log = logging.getLogger(__name__)

_TIMED_STEPS = 3


@dataclass(frozen=True)
class Draft:
    """A loaded draft model. It is not compared with transformers, as no reply depends on it."""

    runner: NativeRunner
    vocabulary_size: int
    context_tokens: int

    def beside(self, served: Runner, block_count: int) -> DraftModel:
        """Give it a cache. Call this before the served model's holds anything."""
        self.runner.allocate(block_count)
        cost = _step_seconds(self.runner) / _step_seconds(served)
        log.info("a step of the draft model takes %.0f%% of the time of the served model's", 100 * cost)
        return DraftModel(self.runner, cost, self.vocabulary_size, self.context_tokens)


def load_draft(config: Config, served: ModelMetadata) -> Draft:
    assert config.draft_model
    try:
        checkpoint = Checkpoint(
            Config(model=config.draft_model, runner="native", trust_remote_code=config.trust_remote_code)
        )
        metadata = checkpoint.metadata
        if metadata.sources.adapter:
            raise LoadError("it is an adapter; merge it into its base")
        _check_vocabulary(metadata, served)
        context = min(metadata.context_tokens, served.context_tokens)
        if not checkpoint.spec:
            raise UnsupportedError(checkpoint.why_no_spec)
        (model := checkpoint.take_plain()).release()
        threads, flags = torch.get_num_threads(), build.best_flags()
        runner = NativeRunner(model.spec, model.weights, context, threads, flags, int8_head=True)
        if runner.cache_spec.state_bytes:
            raise LoadError("a wrong guess cannot be taken out of its recurrent state")
    except (StartupError, UnsupportedError) as error:
        raise StartupError(f"--draft-model: {error}") from None
    return Draft(runner, min(metadata.vocabulary_rows, served.vocabulary_rows), context)


def _check_vocabulary(draft: ModelMetadata, served: ModelMetadata) -> None:
    """Added tokens may differ, since a fine-tune often has its own."""
    ids, added = served.tokenizer.get_vocab(), draft.tokenizer.get_added_vocab()
    replaced = set(served.tokenizer.get_added_vocab().values())
    for token, token_id in draft.tokenizer.get_vocab().items():
        if ids.get(token) != token_id and token not in added and token_id not in replaced:
            raise LoadError(f"its vocabulary is not the served model's: only it has {token!r} as {token_id}")


def _step_seconds(runner: Runner) -> float:
    batch, times = Batch.of([Span([0], 0, [0], 1)]), []
    for _ in range(_TIMED_STEPS):
        started = time.perf_counter()
        runner.run(batch)
        times.append(time.perf_counter() - started)
    return min(times)
