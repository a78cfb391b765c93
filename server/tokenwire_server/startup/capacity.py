"""The default batch size, token budget and KV cache size of the batching engine."""

import logging
from dataclasses import dataclass

import torch

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.resources import available_memory
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import BLOCK_TOKENS, blocks_for

log = logging.getLogger(__name__)

_RUNNING_PER_THREAD = 32
_MOST_RUNNING_CPU = 128
_RUNNING_GPU = 64
# Large enough to keep the arithmetic busy, and small enough that streams hardly pause for a prefill.
_STEP_TOKENS_CPU = 256
_STEP_TOKENS_GPU = 1024
# Reusable prefixes fill whatever the cache is given, so on a CPU it does not take all that it could.
_ROOMY_CPU_CACHE_BYTES = 4 * 2**30
# The rest is for the graphs, for fragmentation, and for adapters that are loaded while serving.
_GPU_FRACTION = 0.85


@dataclass(frozen=True)
class Capacity:
    max_running: int
    step_tokens: int
    block_count: int
    context_tokens: int


def step_limits(config: Config, on_gpu: bool) -> tuple[int, int]:
    """The most requests and the most tokens in a step."""
    usual = _RUNNING_GPU if on_gpu else min(_RUNNING_PER_THREAD * torch.get_num_threads(), _MOST_RUNNING_CPU)
    max_running = config.max_running or usual
    return max_running, max(_STEP_TOKENS_GPU if on_gpu else _STEP_TOKENS_CPU, 2 * max_running)


def plan_capacity(config: Config, block_bytes: int, context: int, gpu_room: int | None = None) -> Capacity:
    """Size the engine. `gpu_room` is the bytes free on the GPUs for a cache, beside the largest step."""
    max_running, step_tokens = step_limits(config, gpu_room is not None)
    free = available_memory() if gpu_room is None else gpu_room
    context_bytes = blocks_for(context) * block_bytes
    size = config.kv_cache_bytes
    if size is None:
        if gpu_room is None:
            size = min(free // 2, max(_ROOMY_CPU_CACHE_BYTES, context_bytes))
        else:
            size = int(free * _GPU_FRACTION)
        size = min(size, max_running * context_bytes)
    elif size > free:
        raise StartupError(f"--kv-cache-bytes is {size}, and only {free} bytes of memory are free")

    block_count = size // block_bytes
    held = block_count * BLOCK_TOKENS
    if held < context:
        problem = f"a KV cache of {size} bytes holds {held} tokens, and a context of {context} needs"
        if config.max_context or not held:
            raise StartupError(f"{problem} {context_bytes}; change --kv-cache-bytes or --max-context")
        log.warning("%s %d; serving a context of %d", problem, context_bytes, held)
    return Capacity(max_running, step_tokens, block_count, min(context, held))
