"""The default batch size, token budget and KV cache size of the batching engine."""

import logging
from dataclasses import dataclass

import torch

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.resources import available_memory
from tokenwire_server.config.settings import MOST_DEFAULT_RUNNING, Config
from tokenwire_server.engine.batch import BLOCK_TOKENS, KVCacheSpec, blocks_for
from tokenwire_server.engine.cache.state import SLOTS_PER_SEQUENCE
from tokenwire_server.engine.cache.window import window_quota

log = logging.getLogger(__name__)

_RUNNING_PER_THREAD = 32
_RUNNING_GPU = 64
# Large enough to keep the arithmetic busy, and small enough that streams hardly pause for a prefill.
_STEP_TOKENS_CPU = 256
_STEP_TOKENS_GPU = 1024
# On a GPU, drafts fill a step up to this many rows, in all and for each request that may run. Each row needs
# memory for its logits, and in a larger step a row is no longer nearly free.
_DRAFT_STEP_TOKENS_GPU, _DRAFT_ROWS_PER_REQUEST = 128, 16
# Reusable prefixes fill whatever the cache is given, so on a CPU it does not take all that it could.
_ROOMY_CPU_CACHE_BYTES = 4 * 2**30
# Slots of recurrent state for each running request: its own, and some for snapshots.
_USUAL_SLOTS, _FEWEST_SLOTS = SLOTS_PER_SEQUENCE + 2, SLOTS_PER_SEQUENCE + 1
_LEAST_RUNNING = 8  # the default cache grows to hold the states of this many
# The rest is for the graphs, for fragmentation, and for adapters that are loaded while serving.
_GPU_FRACTION = 0.85


@dataclass(frozen=True)
class Capacity:
    max_running: int
    step_tokens: int
    span_tokens: int  # the most of one sequence in a step, which exceeds its budget for an image
    block_count: int
    context_tokens: int
    state_count: int = 0
    window_count: int = 0  # the sliding layers' blocks, if they have a pool of their own
    draft_step_tokens: int = 0  # the most in a step that has drafts

    def kv_bytes(self, spec: KVCacheSpec) -> int:
        window_count = self.window_count or self.block_count
        return self.block_count * spec.full_bytes + window_count * spec.window_bytes


def step_limits(config: Config, on_gpu: bool) -> tuple[int, int]:
    """The most requests and the most tokens in a step."""
    usual = _RUNNING_GPU if on_gpu else _RUNNING_PER_THREAD * torch.get_num_threads()
    max_running = config.max_running or min(usual, MOST_DEFAULT_RUNNING)
    return max_running, max(_STEP_TOKENS_GPU if on_gpu else _STEP_TOKENS_CPU, 2 * max_running)


def draft_step_tokens_on_gpu(max_running: int) -> int:
    return min(_DRAFT_STEP_TOKENS_GPU, _DRAFT_ROWS_PER_REQUEST * max_running)


def plan_capacity(
    config: Config,
    spec: KVCacheSpec,
    context: int,
    gpu_room: int | None = None,
    bidirectional_tokens: int = 0,
    beams: int = 1,
) -> Capacity:
    """Size the engine. `gpu_room` is the bytes free on the GPUs for a cache, beside the largest step.

    A request may fill a context for each of its `beams`.
    """
    max_running, step_tokens = step_limits(config, gpu_room is not None)
    span_tokens = max(step_tokens, bidirectional_tokens)
    free = available_memory() if gpu_room is None else gpu_room
    context_blocks, quota = blocks_for(context), window_quota(spec.window, span_tokens)
    unslid_bytes = context_blocks * spec.block_bytes
    context_bytes = context_blocks * spec.full_bytes + min(context_blocks, quota) * spec.window_bytes
    size = config.kv_cache_bytes
    if size is None:
        request_state_bytes = _USUAL_SLOTS * spec.state_bytes
        if gpu_room is None:
            states = (config.max_running or _LEAST_RUNNING) * request_state_bytes
            # Count the full-attention blocks twice, so that the sliding-window pool holds several windows.
            blocks = min(unslid_bytes, context_bytes + context_blocks * spec.full_bytes)
            size = min(free // 2, max(_ROOMY_CPU_CACHE_BYTES, blocks + states, 2 * states))
        else:
            size = int(free * _GPU_FRACTION)
        size = min(size, max_running * (beams * unslid_bytes + request_state_bytes))
    elif size > free:
        raise StartupError(f"--kv-cache-bytes is {size}, and only {free} bytes of memory are free")

    state_count = 0
    if spec.state_bytes:
        state_count, max_running = _plan_states(config, spec, size, context_bytes, max_running)
    state_bytes = state_count * spec.state_bytes
    block_count, window_count = (size - state_bytes) // spec.block_bytes, 0
    if spec.window_bytes and min(context_blocks, block_count) > quota:
        block_count, window_count = _plan_pools(
            config, spec, size - state_bytes, context_blocks, quota, max_running
        )
    held = block_count * BLOCK_TOKENS
    if held < context:
        problem = f"a KV cache of {size} bytes holds {held} tokens, and a context of {context} needs"
        needed = context_bytes + state_bytes
        if config.max_context or not held:
            raise StartupError(f"{problem} {needed}; change --kv-cache-bytes or --max-context")
        log.warning("%s %d; serving a context of %d", problem, needed, held)
    with_drafts = step_tokens if gpu_room is None else draft_step_tokens_on_gpu(max_running)
    context = min(context, held)
    return Capacity(
        max_running, step_tokens, span_tokens, block_count, context, state_count, window_count, with_drafts
    )


def log_capacity(capacity: Capacity, spec: KVCacheSpec) -> None:
    if capacity.state_count:
        log.info(
            "recurrent state takes up to %.0f MiB, in %d slots for %d running requests and snapshots",
            capacity.state_count * spec.state_bytes / 2**20,
            capacity.state_count,
            capacity.max_running,
        )
    window_tokens = capacity.window_count * BLOCK_TOKENS
    tokens = (not spec.full_bytes and window_tokens) or capacity.block_count * BLOCK_TOKENS
    log.info("the KV cache holds %d tokens in up to %.0f MiB", tokens, capacity.kv_bytes(spec) / 2**20)
    if window_tokens:
        log.info("sliding layers keep a request's last %d tokens, and %d in all", spec.window, window_tokens)


def _plan_states(
    config: Config, spec: KVCacheSpec, size: int, context_bytes: int, max_running: int
) -> tuple[int, int]:
    """The slots of recurrent state in a cache of `size` bytes, and the running requests that they allow."""
    # Blocks keep half of the cache, or room for a whole context if that is less.
    room = size - min(size // 2, context_bytes)
    state_count = min(room // spec.state_bytes, _USUAL_SLOTS * max_running)
    if state_count < SLOTS_PER_SEQUENCE:
        raise StartupError(
            f"a cache of {size} bytes has no room for {SLOTS_PER_SEQUENCE} recurrent states "
            f"of {spec.state_bytes} bytes; change --kv-cache-bytes"
        )
    slots = SLOTS_PER_SEQUENCE if config.max_running else _FEWEST_SLOTS
    max_running = min(max_running, max(1, state_count // slots))
    if max_running < (config.max_running or 0):
        log.warning(
            "the cache holds the states of only %d running requests; see --kv-cache-bytes", max_running
        )
    return state_count, max_running


def _plan_pools(
    config: Config, spec: KVCacheSpec, size: int, context_blocks: int, quota: int, max_running: int
) -> tuple[int, int]:
    """Split `size` bytes into blocks of the layers that see the whole context, and of the sliding ones."""
    even = size // spec.block_bytes
    if not spec.full_bytes:  # full-attention blocks then take no memory, and only name prefixes
        return even + _LEAST_RUNNING * context_blocks, even
    # Sliding layers get a window for every running request, and at least half of an even share for prefixes.
    windows = (max_running + 1) * quota
    wanted = min(even, max(windows, even // 2))
    # The sliding pool shrinks to fit one whole context, and down to one window if --max-context asks for it.
    least = quota if config.max_context else max(quota, min(windows, even // 2))
    spare = (size - context_blocks * spec.full_bytes) // spec.window_bytes
    window_count = min(wanted, max(spare, least))
    return (size - window_count * spec.window_bytes) // spec.full_bytes, window_count
