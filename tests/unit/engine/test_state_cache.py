"""Recurrent state under the engine: which snapshots are kept and reused, and how much memory it takes."""

from functools import partial

import pytest

from tests.support.jobs import make_job
from tests.support.models.families import random_family_model
from tests.support.models.reference import STORY, Reference
from tests.support.runners import native_runner, random_sequences
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import KVCacheSpec
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.startup import capacity
from tokenwire_server.startup.capacity import plan_capacity

SYSTEM, *QUESTIONS = random_sequences([100, 50, 50, 50])


@pytest.fixture
def ask():
    """Gives a prompt's reply and its cached tokens, with room for four snapshots."""
    engine = Engine(
        native_runner(random_family_model("qwen3_5_text")), Scheduler(KVCache(64, None, 6), 1, 256)
    )

    def ask(prompt, count=1):
        job, delivered = make_job(prompt, max_new_tokens=count, ignore_eos=True)
        engine.submit(job)
        while engine.step():
            engine.scheduler.audit()
        reply = Chunk.join(delivered)
        return reply.token_ids, reply.summary.usage.cached_prompt_tokens

    return ask


def test_a_prefix_that_two_prompts_share_gets_a_snapshot_for_the_third(ask):
    assert [ask(SYSTEM + question)[1] for question in QUESTIONS] == [0, 0, 96]


def test_a_long_reply_keeps_its_last_snapshot_and_evicts_no_other(ask):
    reply, _ = ask(SYSTEM, 200)
    assert ask(SYSTEM + reply + QUESTIONS[0])[1] == 288
    assert ask(SYSTEM[:-5] + QUESTIONS[1])[1] == 80  # as a template that drops `<think>` renders it


def test_a_chats_second_turn_gets_most_of_its_prompt_from_the_cache(families):
    folder = families["lfm2"].folder
    messages = [{"role": "user", "content": STORY * 3}]
    with Server(folder) as server:
        generate = partial(server.client.generate, temperature=0, max_new_tokens=12, top_logprobs=0)
        generate(messages=messages)
        messages += [{"role": "assistant", "content": "Go on."}, {"role": "user", "content": "No."}]
        reply = generate(messages=messages)
        server.settle()
    Reference(folder).answer({"messages": messages}).check(reply)
    assert reply.summary.usage.cached_prompt_tokens > 0.75 * reply.summary.usage.prompt_tokens


@pytest.mark.parametrize("size", [5000, 20_000, 10**6])
def test_blocks_and_states_share_one_bound(size):
    planned = plan_capacity(Config("m", kv_cache_bytes=size), KVCacheSpec(100, state_bytes=1000), 160)
    assert 100 * planned.block_count + 1000 * planned.state_count <= size
    assert planned.state_count > 2 * planned.max_running
    assert planned.context_tokens == 160


def test_too_few_states_lower_the_batch_size_or_are_refused(caplog):
    plan = partial(plan_capacity, spec=KVCacheSpec(100, state_bytes=1000), context=160)
    assert plan(Config("m", kv_cache_bytes=5000, max_running=3)).max_running == 2
    assert "only 2 running requests" in caplog.text
    with pytest.raises(StartupError, match="no room for 2 recurrent states"):
        plan(Config("m", kv_cache_bytes=2500))


@pytest.mark.parametrize("name", ["lfm2", "phi4_mini"])
def test_a_context_that_no_cache_can_hold_is_refused(families, monkeypatch, name):
    monkeypatch.setattr(capacity, "available_memory", lambda: 2**19)
    with pytest.raises(StartupError, match="a context of 1024 needs"):
        Server(families[name].folder, "--max-context", 1024)
