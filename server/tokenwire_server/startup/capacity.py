"""The default batch size, token budget and KV cache size of the batching engine."""

import logging
from dataclasses import dataclass

import torch

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.resources import available_memory
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import BLOCK_TOKENS, blocks_for
from tokenwire_server.engine.state_cache import SLOTS_PER_SEQUENCE

log = logging.getLogger(__name__)

_RUNNING_PER_THREAD = 32
_MOST_RUNNING_CPU = 128
_RUNNING_GPU = 64
# Large enough to keep the arithmetic busy, and small enough that streams hardly pause for a prefill.
_STEP_TOKENS_CPU = 256
_STEP_TOKENS_GPU = 1024
# Reusable prefixes fill whatever the cache is given, so on a CPU it does not take all that it could.
_ROOMY_CPU_CACHE_BYTES = 4 * 2**30
# Slots of recurrent state for each running request: its own, and some for snapshots.
_USUAL_SLOTS, _FEWEST_SLOTS = SLOTS_PER_SEQUENCE + 2, SLOTS_PER_SEQUENCE + 1
_LEAST_RUNNING = 8  # the default cache grows to hold the states of this many
# The rest is for the graphs, for fragmentation, and for adapters that are loaded while serving.
_GPU_FRACTION = 0.85


class CacheTooSmallError(StartupError):
    """The cache cannot hold one request of the longest context."""


@dataclass(frozen=True)
class Capacity:
    max_running: int
    step_tokens: int
    block_count: int
    context_tokens: int
    state_count: int = 0


def step_limits(config: Config, on_gpu: bool) -> tuple[int, int]:
    """The most requests and the most tokens in a step."""
    usual = _RUNNING_GPU if on_gpu else min(_RUNNING_PER_THREAD * torch.get_num_threads(), _MOST_RUNNING_CPU)
    max_running = config.max_running or usual
    return max_running, max(_STEP_TOKENS_GPU if on_gpu else _STEP_TOKENS_CPU, 2 * max_running)


def plan_capacity(
    config: Config, block_bytes: int, context: int, gpu_room: int | None = None, state_bytes: int = 0
) -> Capacity:
    """Size the engine. `gpu_room` is the bytes free on the GPUs for a cache, beside the largest step."""
    max_running, step_tokens = step_limits(config, gpu_room is not None)
    free = available_memory() if gpu_room is None else gpu_room
    context_bytes, request_state_bytes = blocks_for(context) * block_bytes, _USUAL_SLOTS * state_bytes
    size = config.kv_cache_bytes
    if size is None:
        if gpu_room is None:
            states = (config.max_running or _LEAST_RUNNING) * request_state_bytes
            size = min(free // 2, max(_ROOMY_CPU_CACHE_BYTES, context_bytes + states, 2 * states))
        else:
            size = int(free * _GPU_FRACTION)
        size = min(size, max_running * (context_bytes + request_state_bytes))
    elif size > free:
        raise StartupError(f"--kv-cache-bytes is {size}, and only {free} bytes of memory are free")

    state_count = 0
    if state_bytes:
        # Blocks keep half of the cache, or room for a whole context if that is less.
        room = size - min(size // 2, context_bytes)
        state_count = min(room // state_bytes, _USUAL_SLOTS * max_running)
        if state_count < SLOTS_PER_SEQUENCE:
            raise CacheTooSmallError(
                f"a cache of {size} bytes has no room for {SLOTS_PER_SEQUENCE} recurrent states "
                f"of {state_bytes} bytes; change --kv-cache-bytes"
            )
        slots = SLOTS_PER_SEQUENCE if config.max_running else _FEWEST_SLOTS
        max_running = min(max_running, max(1, state_count // slots))
        if max_running < (config.max_running or 0):
            log.warning(
                "the cache holds the states of only %d running requests; see --kv-cache-bytes", max_running
            )
    block_count = (size - state_count * state_bytes) // block_bytes
    held = block_count * BLOCK_TOKENS
    if held < context:
        problem = f"a KV cache of {size} bytes holds {held} tokens, and a context of {context} needs"
        needed = context_bytes + state_count * state_bytes
        if config.max_context or not held:
            raise CacheTooSmallError(f"{problem} {needed}; change --kv-cache-bytes or --max-context")
        log.warning("%s %d; serving a context of %d", problem, needed, held)
    return Capacity(max_running, step_tokens, block_count, min(context, held), state_count)
