"""The scheduler and the engine, on a fake model."""

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from tests.support.fake_model import (
    BREAKS_THE_MODEL,
    WINDOW,
    FakeRunner,
    add,
    plain_answer,
    run_to_the_end,
    stepped_by_hand,
)
from tests.support.jobs import make_job
from tests.support.server import wait_until
from tokenwire_server.api.errors import InternalError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Output
from tokenwire_server.engine.batch import HostLogits, blocks_for
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.cache.window import window_quota
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler

CONTEXT = 96
STEMS = [[], [7] * 40, [7] * 20 + [8] * 30]

requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            list.__add__, st.sampled_from(STEMS), st.lists(st.integers(4, 6), min_size=1, max_size=6)
        ),
        "count": st.integers(1, 40),
        "salt": st.sampled_from(["", "other"]),
        "tenant": st.sampled_from("aabc"),
        "scored": st.sampled_from([False, False, True]),
        "arrives": st.integers(0, 12),
        "cancelled": st.none() | st.integers(0, 40),
    }
)


@settings(max_examples=120)
@given(
    st.lists(requests, min_size=2, max_size=8),
    st.integers(0, 8),
    st.none() | st.integers(0, 4),
    st.integers(1, 6),
    st.integers(6, 70),
)
def test_any_load_gives_the_plain_answers_and_leaks_nothing(
    requests, spare_blocks, spare_windows, max_running, step_tokens
):
    windows = 0 if spare_windows is None else window_quota(WINDOW, step_tokens) + spare_windows
    engine = stepped_by_hand(blocks_for(CONTEXT) + spare_blocks, max_running, step_tokens, False, windows)
    scheduler = engine.scheduler
    jobs = [
        make_job(
            request["prompt"],
            max_new_tokens=request["count"],
            temperature=0,
            cache_salt=request["salt"],
            tenant=request["tenant"],
            output=Output(prompt_logprobs=request["scored"]),
        )
        for request in requests
    ]
    for clock in range(2000):
        for request, (job, _) in zip(requests, jobs, strict=True):
            if clock == request["arrives"]:
                engine.submit(job)
            if clock == request["cancelled"]:
                job.cancel()
        over = [job for job, _ in jobs if job.over]
        step = engine.step()
        scheduler.audit()
        assert len(scheduler.running_set.running) <= max_running
        assert sum(work.length for work in step) <= step_tokens
        assert not any(work.sequence.job in over for work in step)
        if not step:
            assert [*scheduler.running_set.waiting, *scheduler.running_set.running] == []
            if clock > 12:
                break
    assert scheduler.cache.usage == 0
    event(f"preempted: {scheduler.running_set.preemptions > 0}")

    for request, (_, delivered) in zip(requests, jobs, strict=True):
        reply = Chunk.join(delivered)
        expected = plain_answer(request["prompt"], request["count"])
        assert reply.token_ids == expected[: len(reply.token_ids)]
        if request["cancelled"] is None:
            assert len(reply.token_ids) == request["count"]
            assert sum(chunk.summary is not None for chunk in delivered) == 1
            assert [entry.token_id for entry in reply.prompt_logprobs] == request["prompt"] * request[
                "scored"
            ]


def test_a_long_prompt_is_chunked_and_never_pauses_a_stream():
    engine = stepped_by_hand(16, 4, 32)
    add(engine, [4], 5)
    add(engine, [5] * 80, 2)
    assert run_to_the_end(engine) == [[1, 31], [1, 31], [1, 18], [1, 1], [1]]


def test_samples_wait_for_their_prompt_and_no_other_request_does():
    engine = stepped_by_hand(32, 8, 64)
    for prompt in [*[[5] * 40] * 4, [5] * 10]:
        add(engine, prompt, 1)
    assert [sorted(step) for step in run_to_the_end(engine)] == [[10, 40], [8, 8, 8]]


def test_the_next_sample_takes_over_a_cancelled_prefill():
    engine = stepped_by_hand(32, 8, 32)
    first, _ = make_job([5] * 70)
    engine.submit(first)
    others = [add(engine, [5] * 70, 2) for _ in range(2)]
    engine.step()
    first.cancel()
    run_to_the_end(engine)
    assert [Chunk.join(delivered).token_ids for delivered in others] == [plain_answer([5] * 70, 2)] * 2
    assert [delivered[-1].summary.usage.cached_prompt_tokens for delivered in others] == [32, 64]


def test_a_full_cache_preempts_the_youngest_and_both_finish():
    engine = stepped_by_hand(4, 4, 64)
    old, young = add(engine, [4] * 10, 50), add(engine, [5] * 10, 50)
    run_to_the_end(engine)
    assert engine.scheduler.running_set.preemptions == 1
    assert Chunk.join(old).token_ids == plain_answer([4] * 10, 50)
    assert Chunk.join(young).token_ids == plain_answer([5] * 10, 50)
    assert old[-1].summary.timings.total_seconds < young[-1].summary.timings.total_seconds
    assert young[-1].summary.usage.cached_prompt_tokens == 0


def test_a_prefix_is_reused_only_while_the_window_before_its_end_is_cached():
    engine = stepped_by_hand(32, 1, 16, window_count=8)

    def cached_tokens(prompt):
        delivered = add(engine, prompt, 2)
        run_to_the_end(engine)
        assert Chunk.join(delivered).token_ids == plain_answer(prompt, 2)
        return delivered[-1].summary.usage.cached_prompt_tokens

    assert [cached_tokens([4] * length) for length in (200, 210, 180, 50)] == [0, 192, 176, 0]


def test_a_step_that_fails_is_retried_so_that_one_request_fails_alone():
    engine = stepped_by_hand(8, 4, 64)
    before, broken, after = (add(engine, [token_id], 3) for token_id in (4, BREAKS_THE_MODEL, 5))
    run_to_the_end(engine)
    assert [type(item) for item in broken] == [InternalError]
    assert (Chunk.join(before).token_ids, Chunk.join(after).token_ids) == (
        plain_answer([4], 3),
        plain_answer([5], 3),
    )


def test_a_guess_that_spoils_its_step_costs_only_that_step():
    engine = stepped_by_hand(8, 1, 64, speculate=True)
    run, drafts = engine.runner.run, []

    def spoiled_by_drafts(batch):
        drafts.append(len(batch.logit_rows) > 1)
        return HostLogits(run(batch).fetch() * (np.nan if drafts[-1] else 1), batch.draws)

    engine.runner.run = spoiled_by_drafts
    delivered = add(engine, [9] * 20, 10, logit_bias={9: 50})
    run_to_the_end(engine)
    assert (Chunk.join(delivered).token_ids, sum(drafts)) == ([9] * 10, 1)


def test_an_engine_that_dies_fails_its_jobs():
    engine = Engine(FakeRunner(4), Scheduler(KVCache(4), 1, 8))
    engine.scheduler.schedule = lambda: 1 / 0
    job, delivered = make_job([4])
    engine.submit(job)
    engine.start()
    wait_until(lambda: not engine.alive)
    assert [type(item) for item in delivered] == [InternalError]


@pytest.mark.parametrize("tables", ["block_tables", "window_tables"])
def test_the_fake_model_notices_a_wrong_block(tables):
    engine = stepped_by_hand(4, 1, 64, window_count=7)
    add(engine, range(4, 24), 2)
    engine.step()
    batch = engine.scheduler.cache.batch.batch_of(engine.scheduler.schedule())
    right = engine.runner.run(batch).fetch()
    getattr(batch, tables)[0, 0] = 3
    assert not np.array_equal(engine.runner.run(batch).fetch(), right)
