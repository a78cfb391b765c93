"""Loads the --draft-model or the served model's multi-token head, and times it beside the served model."""

import logging
import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from tokenwire_server.api.errors import LoadError, StartupError, UnsupportedError, cause_of
from tokenwire_server.config.resources import available_memory
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import Batch, KVCacheSpec, Runner, Span
from tokenwire_server.engine.speculation.draft_model import DraftModel, best_tokens
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.models import gpu
from tokenwire_server.models.families.mtp import HeadSpec, describe_head
from tokenwire_server.models.files.head_folders import head_folders
from tokenwire_server.models.spec import ModelSpec
from tokenwire_server.models.weights import Weights
from tokenwire_server.models.weights.mtp import head_tensors, read_head
from tokenwire_server.models.weights.safetensors import SavedTensor, saved_tensors
from tokenwire_server.runners.cpu import build
from tokenwire_server.runners.cpu.runner import NativeRunner

log = logging.getLogger(__name__)

_TIMED_STEPS = 3


@dataclass(frozen=True)
class Draft:
    """A loaded draft model or head. It is not compared with transformers, as no reply depends on it."""

    runner: Runner
    vocabulary_size: int
    context_tokens: int
    is_head: bool = False

    def added_to(self, served: KVCacheSpec) -> KVCacheSpec:
        """Its cache has a block for each of the served model's full-attention blocks."""
        return replace(served, full_bytes=served.full_bytes + self.runner.cache_spec.block_bytes)

    def timed_beside(self, served: Runner, adapter: Any) -> DraftModel:
        """Call this once both have their caches, and before those hold anything."""
        own, whole = (Batch.of([Span([0], 0, [0], 1, each)]) for each in (None, adapter))
        cost = _cost(
            lambda: best_tokens(self.runner.run(own), 1, self.vocabulary_size),
            lambda: served.run(whole).sample([], {})(),
        )
        log.info("drafting a token takes %.0f%% of the time of the served model's step", 100 * cost)
        return DraftModel(self.runner, cost, self.vocabulary_size, self.context_tokens, self.is_head)


def load_head(
    config: Config,
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    new_runner: Callable[[ModelSpec, Weights], Runner],
) -> Draft | None:
    """The multi-token head, if the family has one and it can be used. Otherwise the log says why not."""
    metadata, spec = checkpoint.metadata, checkpoint.spec
    if config.speculation == "off" or metadata.pooling or not spec:
        return None
    try:
        if not (head := describe_head(checkpoint.model_config, spec, dtype)):
            return None
        if checkpoint.ranks > 1:
            log.info("no drafts from a multi-token head, which cannot be sharded")
            return None
        if not (found := _find_head(head, metadata)):
            log.info(
                "no drafts from a multi-token head: the model has no %s* tensors, which transformers does "
                "not save. --base-model can name the release that has them",
                head.prefix,
            )
            return None
        name, tensors = found
        weights = read_head(head, tensors, dtype, next(iter(checkpoint.devices)))
        size = sum(tensor.end - tensor.start for tensor in tensors)
        if 2 * size > available_memory():  # a tensor is held twice while it is packed
            raise UnsupportedError(f"its {size / 2**20:.0f} MiB need more memory than is free")
        runner = new_runner(head.spec, weights)
    except Exception as error:  # the model serves the same replies without it
        gpu.check_usable(checkpoint.devices)
        log.warning("no drafts from the multi-token head, because %s", cause_of(error))
        return None
    log.info("drafting with the multi-token head of %r, which is saved in %.0f MiB", name, size / 2**20)
    return Draft(runner, metadata.vocabulary_rows, metadata.context_tokens, is_head=True)


def _find_head(head: HeadSpec, metadata: ModelMetadata) -> tuple[str, list[SavedTensor]] | None:
    for name, folder in head_folders(metadata.sources, head.prefix):
        # Tools that put a head back often give it a file that the index does not list.
        if tensors := head_tensors(head, saved_tensors(sorted(folder.glob("*.safetensors")))):
            return name, tensors
    return None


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


def _cost(draft_step: Callable[[], object], served_step: Callable[[], object]) -> float:
    own, whole = (
        min(timeit.repeat(step, repeat=_TIMED_STEPS, number=1)) for step in (draft_step, served_step)
    )
    return own / whole
