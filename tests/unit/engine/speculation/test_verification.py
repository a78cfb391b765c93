"""How a step verifies drafts, and what it keeps of a wrong one."""

import pytest

from tests.support.drafts import dictate_drafts, note_drafts
from tests.support.fake_model import FakeRunner, add, plain_answer, run_to_the_end, stepped_by_hand
from tests.support.jobs import make_job
from tokenwire_server.api.reply import Chunk
from tokenwire_server.engine import batch
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.engine.speculation import step_cost
from tokenwire_server.engine.speculation.drafter import Drafter
from tokenwire_server.engine.speculation.idle_cost import IdleCost

PROMPT = [4, 5, 6]
TEXT = PROMPT + plain_answer(PROMPT, 150)


def engine_with(state_count=0, step_tokens=32, draft_step_tokens=None):
    cache = KVCache(32, state_count=state_count)
    return Engine(FakeRunner(32), Scheduler(cache, 2, step_tokens, Drafter(step_cost.GPU), draft_step_tokens))


@pytest.mark.parametrize("options", [{}, {"frequency_penalty": 2}], ids=["plain", "edited"])
def test_a_sampled_reply_is_unchanged_and_no_row_after_a_wrong_guess_is_sampled(monkeypatch, options):
    def reply(engine):
        job, delivered = make_job(PROMPT, max_new_tokens=40, ignore_eos=True, **options)
        engine.submit(job)
        run_to_the_end(engine)
        return Chunk.join(delivered).token_ids

    plain, sampled, sample_rows = reply(stepped_by_hand(8, 1, 32)), [], batch.sample_rows
    dictate_drafts(monkeypatch, [PROMPT + plain], wrong_every=6)
    monkeypatch.setattr(batch, "sample_rows", lambda *given: sampled.extend(given[1]) or sample_rows(*given))
    monkeypatch.delattr(batch.HostLogits, "fetch")
    drafts = note_drafts(engine := engine_with())
    assert reply(engine) == plain
    assert (len(sampled), set(drafts)) == (40, {False, True})


@pytest.mark.parametrize(
    ("state_count", "lengths"), [(0, [6, 4, 4, 3]), (4, [6, 9, 4, 4])], ids=["dense", "hybrid"]
)
def test_only_a_hybrid_computes_a_span_again_after_a_wrong_guess(monkeypatch, state_count, lengths):
    """The first draft follows the prompt. The guesses at positions 5 and 10 are wrong."""
    dictate_drafts(monkeypatch, [TEXT], wrong_every=5)
    delivered = add(engine := engine_with(state_count), PROMPT, 11)
    assert run_to_the_end(engine) == [[length] for length in lengths]
    assert Chunk.join(delivered).token_ids == TEXT[3:14]


def test_a_hybrid_that_computes_tokens_again_is_not_held_up_by_a_prefill(monkeypatch):
    dictate_drafts(monkeypatch, [TEXT], wrong_every=5)
    add(engine := engine_with(6, step_tokens=8), PROMPT, 20)
    engine.step()
    add(engine, [7] * 100, 1)
    assert [(work.length, work.logit_count) for work in engine.step()] == [(6, 1), (2, 0)]


@pytest.mark.parametrize("wrong_every", [2, 999])
def test_a_hybrids_drafted_reply_leaves_a_snapshot_and_recomputes_little(monkeypatch, wrong_every):
    dictate_drafts(monkeypatch, [TEXT], wrong_every, length=14)
    add(engine := engine_with(4, step_tokens=256), PROMPT, 140)
    assert max(map(max, run_to_the_end(engine))) <= 64
    delivered = add(engine, TEXT, 1)
    run_to_the_end(engine)
    assert delivered[-1].summary.usage.cached_prompt_tokens == 128


def test_drafts_fill_a_step_only_up_to_their_own_limit(monkeypatch):
    dictate_drafts(monkeypatch, [TEXT], wrong_every=999, length=9)
    add(engine := engine_with(draft_step_tokens=6), TEXT[:10], 13)
    assert run_to_the_end(engine) == [[10], [6], [6]]


@pytest.mark.parametrize(
    ("gain", "times", "pays"),
    [
        pytest.param(1.1, (5, 4.5, True, False), False, id="a small gain"),
        pytest.param(1.2, (5, 4.5, True, False), True, id="a larger one"),
        pytest.param(3.0, (5, 0.1, True, False), False, id="the host is the limit"),
        pytest.param(3.0, (10, 5, False, True), True, id="the host has three times the tokens to send"),
        pytest.param(1.5, (10, 5, False, True), False, id="the host takes more than drafts save"),
    ],
)
def test_drafts_must_save_the_device_more_than_it_would_idle(gain, times, pays):
    cost = IdleCost()
    for _ in range(30):
        cost.note_gain(gain)
        cost.note_times(*times)
    assert (cost.drafts_pay, cost.could_pay(gain)) == (pays, pays)
