"""Sliding layers: what a long request holds, and how the cache's memory is split for them."""

from functools import cache, partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import make_job
from tests.support.loads import CONTEXT, check_same_bits
from tests.support.models.families import random_family_model
from tests.support.models.reference import STORY, Reference
from tests.support.runners import native_runner, random_sequences
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import KVCacheSpec, blocks_for
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.cache.window import WindowCache, window_quota
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.startup.capacity import plan_capacity

GEMMA3_PATTERN = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "sliding_window": 1024,
}


def test_a_32k_context_of_gemma_3_is_served_from_a_fifth_of_the_memory():
    context, spec = 2**15, native_runner(random_family_model("gemma3_text", **GEMMA3_PATTERN), 16).cache_spec
    fifth = blocks_for(context) * spec.block_bytes * 21 // 100
    planned = plan_capacity(Config("m", kv_cache_bytes=fifth, max_context=context), spec, context)
    assert planned.kv_bytes(spec) <= fifth
    windows = WindowCache(planned.window_count, spec.window, planned.step_tokens)
    scheduler = Scheduler(KVCache(planned.block_count, windows=windows), 1, planned.step_tokens)
    scheduler.running_set.add(make_job(random_sequences([context])[0])[0])
    for _ in range(context // planned.step_tokens):
        [work] = scheduler.schedule()
        scheduler.cache.commit(work.sequence, work.length)
    assert (work.sequence.computed, scheduler.running_set.preemptions) == (context, 0)


@given(
    st.builds(KVCacheSpec, st.sampled_from([0, 10, 50]), st.sampled_from([10, 50]), st.integers(1, 3000)),
    st.integers(1, 20_000),
    st.integers(100, 200_000),
)
def test_the_split_fits_and_never_serves_less_context_than_no_split(spec, context, size):
    plan = partial(plan_capacity, Config("m", kv_cache_bytes=size), context=context)
    planned = plan(spec)
    assert planned.kv_bytes(spec) <= size
    assert planned.context_tokens >= plan(KVCacheSpec(spec.block_bytes)).context_tokens
    if planned.window_count:
        assert window_quota(spec.window, planned.step_tokens) <= planned.window_count <= planned.block_count


def test_the_size_that_a_refusal_names_is_enough():
    def plan(size):
        return plan_capacity(
            Config("m", kv_cache_bytes=size, max_context=8192), KVCacheSpec(10, 50, 512), 8192
        )

    with pytest.raises(StartupError, match="needs 7570;"):
        plan(7569)
    assert plan(7570).context_tokens == 8192


def test_no_load_changes_a_bit():
    # Its later layers read the keys of earlier ones, sliding and not.
    model = random_family_model("gemma4_e")
    check_same_bits(cache(partial(native_runner, model, CONTEXT)), examples=15)


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_a_reply_is_right_after_its_first_blocks_have_been_used_again(families, runner):
    folder, case = families["gemma3_text"].folder, {"prompt": (STORY * 20)[:900]}
    spec = native_runner(random_family_model("gemma3_text"), 16).cache_spec
    size = 64 * spec.full_bytes + 20 * spec.window_bytes
    with Server(folder, "--runner", runner, "--max-context", 1024, "--kv-cache-bytes", size) as server:
        assert 0 < server.backend.scheduler.cache.windows.pool.size < blocks_for(900)
        replies = [
            server.client.generate(**case, temperature=0, max_new_tokens=12, top_logprobs=0) for _ in range(2)
        ]
        server.settle()
    for reply in replies:
        Reference(folder).answer(case).check(reply)
    assert replies[1].summary.usage.cached_prompt_tokens == 896
