"""Score gives each candidate the logprobs that transformers gives it."""

import asyncio
import math
from functools import partial

import pytest

import tokenwire
from tests.support.devices import PATHS
from tests.support.models.reference import STORY
from tests.support.models.tokenizers import EOS
from tests.support.server import Server, wait_until
from tests.support.templates import SYSTEM_IN_LAST_TURN

QUESTION = [{"role": "user", "content": STORY}]


def check(score, reference, prompt_ids, whole_ids):
    expected = reference.logprobs(whole_ids)
    own = whole_ids[len(prompt_ids) :]
    logprobs = [expected[position, token].item() for position, token in enumerate(own, len(prompt_ids) - 1)]
    assert (list(score.token_ids), score.token_count) == (own, len(own))
    assert score.token_logprobs == pytest.approx(logprobs, abs=3e-4)
    assert score.logprob == pytest.approx(sum(logprobs), abs=3e-4 * len(own))


def test_a_chats_candidates_end_their_turn_and_share_their_prompt(tiny, tiny_reference, path):
    texts = ["yes", "no", "", "It is a long answer, which takes more than one step. " * 2 + "x" * 30]
    result = tiny.client.score(messages=QUESTION, candidates=texts, cache_salt="shared")
    prompt_ids = tiny_reference.encode(messages=QUESTION)
    for text, score in zip(texts, result.scores, strict=True):
        whole = tiny_reference.tokenizer.apply_chat_template(
            [*QUESTION, {"role": "assistant", "content": text}]
        )
        check(score, tiny_reference, prompt_ids, whole["input_ids"])
    total = sum(math.exp(score.logprob) for score in result.scores)
    assert [s.probability for s in result.scores] == pytest.approx(
        [math.exp(s.logprob) / total for s in result.scores]
    )
    shared_blocks = 0 if path == "generate" else (len(prompt_ids) - 1) // 16
    assert result.summary.cached_prompt_tokens == 16 * shared_blocks * (len(texts) - 1)
    assert result.summary.fingerprint == tiny.client.info().fingerprint
    tiny.settle()


def test_a_candidate_follows_the_prompt_that_generate_would_send(tiny, tiny_reference, path):
    turns = [("system", "Rules"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2")]
    messages = [{"role": role, "content": text} for role, text in turns]
    with Server(tiny.client.info().model, *PATHS[path], "--chat-template", SYSTEM_IN_LAST_TURN) as server:
        [score] = server.client.score(messages=messages, candidates=["yes"]).scores
    prompt = "[INST]Q1[/INST]A1</s>[INST]Rules\n\nQ2[/INST]"
    check(score, tiny_reference, tiny_reference.encode(prompt), tiny_reference.encode(f"{prompt}yes{EOS}"))


def test_raw_prompts_open_ends_and_token_ids(tiny, tiny_reference):
    encode, prompt_ids = tiny_reference.encode, tiny_reference.encode("2 + 2 =")
    [whole, ids] = tiny.client.score("2 + 2 =", candidates=[" 4", [7, 8]]).scores
    check(whole, tiny_reference, prompt_ids, encode(f"2 + 2 = 4{EOS}"))
    check(ids, tiny_reference, prompt_ids, [*prompt_ids, 7, 8])
    [begun] = tiny.client.score("2 + 2 =", candidates=[" 4"], open_ended=True).scores
    check(begun, tiny_reference, prompt_ids, encode("2 + 2 = 4"))

    started = [*QUESTION, {"role": "assistant", "content": "It is"}]
    prompt_ids = [*encode(messages=QUESTION), *encode("It is")[1:]]
    options = {"continue_final_message": True, "open_ended": True}
    [rest] = tiny.client.score(messages=started, candidates=[" late"], **options).scores
    check(rest, tiny_reference, prompt_ids, [*prompt_ids, *encode(" late")[1:]])


def test_the_async_client(tiny):
    async def ask():
        async with tokenwire.AsyncClient(tiny.address) as client:
            with pytest.raises(tokenwire.TokenwireError, match="FAILED_PRECONDITION"):
                await client.classify("Hi")
            return await client.score("Hi", candidates=["!"], request_id="mine")

    result = asyncio.run(ask())
    assert (result.summary.request_id, result.scores[0].probability) == ("mine", 1)


def test_a_control_token_typed_in_a_candidate_stays_text(tiny):
    [score] = tiny.client.score(messages=QUESTION, candidates=["<|end|>"]).scores
    assert score.token_count == len("<|end|>") + 1


def test_scoring_beside_generation_changes_neither(tiny, tiny_reference):
    score = partial(tiny.client.score, STORY, candidates=[" Then it rained."], open_ended=True)
    generate = partial(tiny.client.generate, "Hello", temperature=0, max_new_tokens=12, top_logprobs=0)
    (scored, reply), _ = tiny.together([score, generate])
    encode = tiny_reference.encode
    check(scored.scores[0], tiny_reference, encode(STORY), encode(f"{STORY} Then it rained."))
    tiny_reference.answer({"prompt": "Hello"}).check(reply)


def test_a_call_that_times_out_leaves_no_work_behind(tiny):
    with tiny.steps(hold_at=1) as steps:
        with pytest.raises(tokenwire.DeadlineExceededError):
            tiny.client.score("Hi", candidates=[f" {n}" for n in range(500)], timeout=2)
        steps.wait_until_held()
        wait_until(lambda: not tiny.open_calls)  # the client can see the deadline before the server does
        steps.released.set()
        tiny.settle()
        assert steps.submitted <= tiny.client.info().limits.max_running + 1


@pytest.mark.parametrize(
    ("keywords", "field", "problem"),
    [
        ({"prompt": "a", "candidates": []}, "candidates", "is empty"),
        ({"prompt": "a", "candidates": ["b"] * 2049}, "candidates", "the limit is 2048"),
        ({"prompt": "a", "candidates": ["b", ""], "open_ended": True}, "candidates[1]", "is empty"),
        ({"prompt": "a", "candidates": ["b" * 300]}, "candidates[0]", "303 tokens with the prompt"),
        ({"prompt": "a" * 300, "candidates": ["b"]}, "prompt", "301 tokens"),
        ({"prompt": "a", "candidates": [[10**6]]}, "candidates[0]", "not in the model's vocabulary"),
        ({"token_ids": [5], "candidates": ["b"]}, "candidates[0]", "must be token_ids"),
        ({"messages": QUESTION, "candidates": QUESTION}, "candidates[0]", "the assistant's message"),
    ],
)
def test_bad_input_is_named(tiny, keywords, field, problem):
    with pytest.raises(tokenwire.InvalidRequestError, match=problem) as caught:
        tiny.client.score(**keywords)
    assert caught.value.field == field


def test_a_call_for_another_task_names_the_right_one(tiny):
    for call in (tiny.client.classify, tiny.client.embed):
        with pytest.raises(tokenwire.TokenwireError, match=r"FAILED_PRECONDITION.*call Generate"):
            call(["Hi"])
