"""Finds the GPU memory that is left for the KV cache, by running the largest steps."""

import gc
import logging
from typing import Any

import numpy as np
import torch

from tokenwire_server.api.errors import StartupError
from tokenwire_server.api.limits import MAX_TOP_LOGPROBS
from tokenwire_server.api.request import Sampling
from tokenwire_server.config.settings import Config
from tokenwire_server.decoding.sampler_io import SamplerInput
from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, Span, blocks_for
from tokenwire_server.engine.scheduler import MAX_SCORED_TOKENS
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.capacity import draft_step_tokens_on_gpu, step_limits

log = logging.getLogger(__name__)

_SHORTEST_CONTEXT = 512


def room_for_cache(
    runner: TorchRunner, config: Config, context: int, adapter: Any, advice: str
) -> tuple[int, int]:
    """The bytes free for the KV cache, and the context, which is halved while a step leaves too few.

    `advice` ends the error if there is no room.
    """
    runner.allocate(1)
    gc.collect()  # frees transformers' reference model
    while True:
        torch.cuda.empty_cache()  # what loading, or the last try, left behind
        runner.followers.ask("empty_cache")
        longest = min(context, max(BLOCK_TOKENS, _reach(runner, _free_blocks(runner))))
        try:
            run_largest_steps(runner, *step_limits(config, on_gpu=True), longest, adapter)
            blocks = _free_blocks(runner)  # torch keeps what the steps took, so that counts as used
        except torch.OutOfMemoryError:
            blocks = 0
        may_halve = not config.max_context and longest >= 2 * _SHORTEST_CONTEXT
        if blocks and (not may_halve or 2 * _reach(runner, blocks) >= longest):
            return blocks * runner.cache_spec.block_bytes, context
        if not may_halve:
            raise StartupError(
                f"the GPU has too little memory for a step with a context of {longest} tokens; "
                f"try a lower --max-context or --max-running{advice}"
            )
        context = longest // 2
        log.warning("the largest step leaves too little of the GPU; trying a context of %d", context)


def _free_blocks(runner: TorchRunner) -> int:
    """Free memory in blocks. Each card holds its own layers' part of a block, so the tightest decides."""
    parts, spec = runner.block_bytes_by_device(), runner.cache_spec
    for device, size in runner.state_bytes_by_device().items():  # any of the memory may go to states
        parts[device] = max(parts[device], -(-size * spec.block_bytes // spec.state_bytes))
    on_other_ranks = runner.followers.ask("free_bytes")
    return min(
        free // size for device, size in parts.items() for free in (gpu.free_bytes(device), *on_other_ranks)
    )


def _reach(runner: TorchRunner, blocks: int) -> int:
    """A bound on the context that the memory of `blocks` can hold, since sliding layers need little of it."""
    spec = runner.cache_spec
    return blocks * spec.block_bytes // max(1, spec.full_bytes) * BLOCK_TOKENS


def run_largest_steps(runner: TorchRunner, running: int, tokens: int, context: int, adapter: Any) -> None:
    """The profiling run. All sequences end at `context` and share one block, as values do not matter."""
    blocks = [0] * blocks_for(context)
    tokens = min(tokens, running * context)
    lengths = [1] * running
    for index in range(running):
        lengths[index] += min(context - 1, tokens - sum(lengths))

    def batch(scored: int) -> Batch:
        counts = [min(scored + 1, lengths[0]), *[1] * (running - 1)]
        return Batch.of(
            [
                Span([0] * n, context - n, blocks, count, adapter)
                for n, count in zip(lengths, counts, strict=True)
            ]
        )

    logits = runner.run(largest := batch(MAX_SCORED_TOKENS))
    size = runner.sampler.vocabulary_size or logits.fetch(0, 1).shape[1]
    rows = range(min(max(running, draft_step_tokens_on_gpu(running)), len(largest.logit_rows)))
    logits.sample(rows, dict.fromkeys(rows, _costliest_input(size)))()


def _costliest_input(size: int) -> SamplerInput:
    ids, amounts = np.zeros(1, np.int64), np.zeros(1, np.float32)
    sampling = Sampling(temperature=1, top_k=0, top_p=0.9, min_p=0.01, typical_p=0.9)
    allowed = np.ones(size, np.bool_)
    return SamplerInput(
        size, ids, ids, amounts, ids, ids, amounts, ids, allowed, sampling, 0.5, None, MAX_TOP_LOGPROBS
    )
