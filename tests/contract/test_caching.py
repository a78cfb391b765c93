"""Prefix reuse and a small cache change what a request costs, never its answer."""

from functools import partial

from tests.support.devices import TINY
from tests.support.models.reference import STORY

GREEDY = {"temperature": 0, "top_logprobs": 0}


def test_a_prefix_is_reused_within_one_salt(tiny, tiny_reference, path):
    def cached_tokens(prompt, salt):
        reply = tiny.client.generate(prompt, cache_salt=salt, max_new_tokens=12, **GREEDY)
        tiny_reference.answer({"prompt": prompt}).check(reply)
        return reply.summary.usage.cached_prompt_tokens

    prompt = STORY[:63]  # four whole blocks, with the start token
    calls = [(prompt, "a"), (prompt, "a"), (prompt + "!", "a"), (prompt[:40] + "?", "a"), (prompt, "b")]
    # A hybrid resumes only at a snapshot, and has none where the fourth prompt parts from the others.
    reused = [0, 48, 64, 0 if TINY == "hybrid" else 32, 0]
    expected = [0] * 5 if path == "generate" else reused
    assert [cached_tokens(*call) for call in calls] == expected


def test_samples_that_arrive_together_compute_their_prompt_once(tiny, tiny_reference, path):
    prompt = STORY[:66]  # four whole blocks and three tokens, with the start token
    ask = partial(tiny.client.generate, prompt, cache_salt="group", max_new_tokens=12, **GREEDY)
    replies, _ = tiny.together([ask] * 4)
    for reply in replies:
        tiny_reference.answer({"prompt": prompt}).check(reply)
    # A hybrid's first snapshot lies some tokens before the prompt's end. The second sample leaves another.
    expected = [0] * 4 if path == "generate" else [0, 48 if TINY == "hybrid" else 64, 64, 64]
    assert sorted(reply.summary.usage.cached_prompt_tokens for reply in replies) == expected


def test_more_requests_than_the_cache_holds_all_get_their_answers(shared, tiny_reference, path):
    batching = path != "generate"
    server = shared(TINY, *["--kv-cache-bytes", "64KiB"] * batching)
    prompts = [f"{n} {STORY[: 7 * n]}" for n in range(6)]
    ask = partial(server.client.generate, max_new_tokens=40, ignore_eos=True, **GREEDY)
    replies, _ = server.together([partial(ask, prompt) for prompt in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        tiny_reference.answer({"prompt": prompt}, 40, eos_token_id=None).check(reply)
    server.settle()
    if batching:
        cache, spec = server.backend.scheduler.cache, server.backend.runner.cache_spec
        room = 2**16 - (cache.states.pool.size * spec.state_bytes if cache.states else 0)
        assert server.client.info().context_tokens == room // spec.block_bytes * 16 <= 128
        assert server.backend.scheduler.running_set.preemptions > 0
