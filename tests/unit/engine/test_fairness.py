"""Who gets each step, each place and each thread. Everything is counted in steps, and nothing is timed."""

import subprocess
import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest

from tests.support.fake_model import add, plain_answer, run_to_the_end, stepped_by_hand
from tests.support.jobs import byte_vocabulary
from tests.support.server import PATIENCE
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Constraint, Output, Sampling
from tokenwire_server.decoding.constraints import guide, sandbox
from tokenwire_server.decoding.constraints.grammar import grammar_of
from tokenwire_server.engine.fair_pool import FairPool


def steps_to_a_token(engine, delivered, most=200):
    for count in range(1, most):
        engine.step()
        engine.scheduler.audit()
        if any(chunk.token_ids for chunk in delivered):
            return count
    raise AssertionError("it is starved")


@pytest.mark.parametrize("tenant", ["", "other"])
@pytest.mark.parametrize("scored", [False, True])
def test_a_short_prompt_shares_the_first_step_of_long_ones(tenant, scored):
    engine = stepped_by_hand(400, 8, 256)
    for token_id in (4, 5):
        add(engine, [token_id] * 1536, 1, output=Output(prompt_logprobs=scored))
    assert steps_to_a_token(engine, add(engine, [6, 7], 1, tenant=tenant)) == 1


@pytest.mark.parametrize("tenant", ["", "other"])
def test_a_long_prompt_gets_half_of_each_step_beside_a_flood_of_short_ones(tenant):
    engine = stepped_by_hand(400, 64, 64)
    long = add(engine, [4] * 640, 1)
    for _ in range(20):
        for token_id in range(10, 20):
            add(engine, [token_id] * 10, 1, tenant=tenant)
        engine.step()
    assert Chunk.join(long).token_ids == plain_answer([4] * 640, 1)


def test_a_prompt_that_needs_most_of_the_cache_is_not_passed_for_ever():
    engine = stepped_by_hand(10, 8, 32)
    add(engine, [5] * 20, 6, tenant="small")
    engine.step()
    large = add(engine, [4] * 150, 1, tenant="large")
    for step in range(20):
        add(engine, [6 + step] * 20, 6, tenant=f"small {step}")
        engine.step()
    assert Chunk.join(large).token_ids


def test_copies_of_one_prompt_still_share_its_prefill():
    engine = stepped_by_hand(400, 8, 64)
    copies = [add(engine, [4] * 193, 2) for _ in range(3)]
    run_to_the_end(engine)
    assert [copy[-1].summary.usage.cached_prompt_tokens for copy in copies] == [0, 192, 192]


@pytest.mark.parametrize(("blocks", "places"), [(400, 4), (12, 32)], ids=["the batch", "the cache"])
def test_a_newcomer_gets_a_place_at_once_and_no_reply_changes(blocks, places):
    engine = stepped_by_hand(blocks, places, 256)
    prompts = [[10 + n] * 33 for n in range(12)]
    heavy = [add(engine, prompt, 12, tenant="heavy") for prompt in prompts]
    engine.step()
    assert (len(engine.scheduler.running_set.running), engine.scheduler.running_set.preemptions) == (4, 0)
    assert steps_to_a_token(engine, add(engine, [5], 3, tenant="light")) == 1
    run_to_the_end(engine)
    assert engine.scheduler.running_set.preemptions == 1
    assert [Chunk.join(reply).token_ids for reply in heavy] == [plain_answer(p, 12) for p in prompts]


def test_with_one_place_tenants_take_turns():
    engine, order = stepped_by_hand(40, 1, 64), []
    for tenant in "aaabbc":
        add(engine, [5], 1, tenant=tenant)
    while step := engine.step():
        order += [work.sequence.tenant for work in step]
    assert "".join(order) == "abcaba"


class HeldGuide:
    """Its masks after the first are slow, and wait to be released."""

    def __init__(self, fails=False):
        self.is_slow, self.released, self._fails = False, threading.Event(), fails

    def allowed(self):
        if self.is_slow:
            assert self.released.wait(PATIENCE)
            if self._fails:
                raise InvalidRequestError("regex", "too slow")
        return np.ones(byte_vocabulary().size, np.bool_)

    def advance(self, token_id):
        self.is_slow = True


@pytest.mark.parametrize("fails", [False, True])
def test_a_slow_mask_delays_only_its_own_request(fails):
    engine, held = stepped_by_hand(40, 4, 64), HeldGuide(fails)
    slow, other = add(engine, [4], 5, guide=held), add(engine, [5], 10)
    for _ in range(10):
        engine.step()
    assert (len(slow), len(Chunk.join(other).token_ids)) == (1, 10)
    held.released.set()
    run_to_the_end(engine)
    assert (
        isinstance(slow[-1], InvalidRequestError)
        if fails
        else Chunk.join(slow).token_ids == plain_answer([4], 5)
    )


def test_masks_count_as_slow_while_they_are(monkeypatch):
    vocabulary = byte_vocabulary().ending_at([1])
    compiled = guide.GrammarCompiler(vocabulary, False).compile(
        grammar_of(Constraint("regex", ["a*"])), vocabulary, Sampling()
    )
    letter = int(np.flatnonzero(compiled.allowed())[-1])

    def is_slow_after(count, seconds):
        monkeypatch.setattr(guide.time, "thread_time", iter(np.arange(1000) * seconds).__next__)
        for _ in range(count):
            compiled.advance(letter)
            compiled.allowed()
        return compiled.is_slow

    quick = guide.QUICK_SECONDS
    assert [is_slow_after(*masks) for masks in [(200, 0.9 * quick), (1, 0.01), (20, 4 * quick), (60, 0)]] == [
        False,
        False,
        True,
        False,
    ]


def test_a_dead_end_leaves_a_shared_prefix_cached():
    class DeadEnd(HeldGuide):
        def allowed(self):
            raise InvalidRequestError("regex", "a dead end")

    engine, prompt = stepped_by_hand(80, 4, 256), [4] * 801
    for options in ({}, {"guide": DeadEnd()}, {}):
        delivered = add(engine, prompt, 1, **options)
        run_to_the_end(engine)
        assert isinstance(delivered[-1], InvalidRequestError) == bool(options)
    assert delivered[-1].summary.usage.cached_prompt_tokens == 800


def test_a_tenant_gets_all_threads_but_one_and_cancelled_work_never_starts():
    pool, began, released, ran = FairPool("test", 2), threading.Semaphore(0), threading.Event(), []

    def held():
        began.release()
        released.wait(PATIENCE)

    heavy = [pool.submit("heavy", held) for _ in range(2)] + [pool.submit("heavy", lambda: ran.append(1))]
    assert all(began.acquire(timeout=PATIENCE) for _ in range(2))
    assert pool.submit("light", lambda: "done").result(PATIENCE) == "done"
    assert heavy[2].cancel()
    released.set()
    pool.submit("heavy", lambda: None).result(PATIENCE)
    pool.close()
    assert ran == []


def test_a_compile_stops_when_its_call_ends(monkeypatch):
    killed, kill = [], subprocess.Popen.kill
    monkeypatch.setattr(subprocess.Popen, "kill", lambda worker: killed.append(worker) or kill(worker))
    slow = grammar_of(Constraint("regex", ["(?i)stopped" + r"[\pL\S]" * 30_000])).for_sandbox()
    with pytest.raises(CancelledError):
        sandbox.problem_with(slow, lambda: True)
    assert [worker.returncode for worker in killed] == [-9]
