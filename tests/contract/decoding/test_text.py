"""The text of a reply, and why it ends."""

import pytest

from tests.support.models.scripted import CONTEXT, prompt_for
from tests.support.models.tokenizers import EOS, TURN


def both_ways(server, prompt, **options):
    """The unary reply, checked to equal the joined stream, and the stream's chunks."""
    reply = server.client.generate(prompt, seed=1, **options)
    chunks = list(server.client.stream(prompt, seed=1, **options))
    assert "".join(chunk.text for chunk in chunks) == reply.text
    assert sum((chunk.token_ids for chunk in chunks), ()) == reply.token_ids
    assert sum((chunk.logprobs for chunk in chunks), ()) == reply.logprobs
    assert [chunk.summary is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[-1].summary.finish_reason == reply.summary.finish_reason
    assert reply.summary.usage.completion_tokens == len(reply.token_ids)
    return reply


def text_after(server, script, tokens, **options):
    """What a stream has shown while the model is held back after that many tokens."""
    with server.steps(hold_at=tokens + 1), server.client.stream(prompt_for(script), **options) as stream:
        text = ""
        for chunk in stream:
            text += chunk.text
            tokens -= len(chunk.token_ids)
            if not tokens:
                return text
    raise AssertionError("the stream ended early")


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("unicode", "你好 🦙 مَرْحَبًا"),
        ("thai", "สวัสดีครับ"),
        ("json", '{"a":1}'),
        ("stray", "ok\ufffd\ufffd\ufffdso\ufffdon"),
    ],
)
def test_the_stream_joins_to_the_unary_text(scripted, script, text):
    reply = both_ways(scripted, prompt_for(script), top_logprobs=0)
    assert (reply.text, reply.summary.finish_reason) == (text, "eos")
    assert reply.logprobs[-1].token_bytes == EOS.encode()
    assert b"".join(entry.token_bytes for entry in reply.logprobs[:-1]).decode(errors="replace") == text


@pytest.mark.parametrize(
    ("script", "tokens", "text"),
    [
        ("unicode", 1, "你"),
        ("unicode", 2, "你"),
        ("unicode", 4, "你好 "),
        ("unicode", 5, "你好 🦙"),
        ("thai", 2, "สวัสดี"),
        ("json", 2, '{"a"'),
        ("stray", 2, "ok\ufffd"),
    ],
)
def test_whole_characters_go_out_as_they_are_made(scripted, script, tokens, text):
    assert text_after(scripted, script, tokens) == text


def test_a_reply_cut_inside_a_character_ends_with_a_replacement(scripted):
    reply = both_ways(scripted, prompt_for("unicode"), max_new_tokens=4)
    assert (reply.text, reply.summary.finish_reason) == ("你好 \ufffd", "max_tokens")


@pytest.mark.parametrize(("prompt", "text"), [("Hello", " big world"), ("1", " 🦙")])
def test_sentencepiece_keeps_every_space(shared, prompt, text):
    server = shared("scripted_sentencepiece")
    assert both_ways(server, prompt).text == text
    assert both_ways(server, prompt, echo_prompt=True).text == prompt + text


def test_no_part_of_a_stop_is_streamed_and_generation_ends_there(scripted):
    assert text_after(scripted, "user", 3, stop="\nUser:") == "Hi"
    with scripted.steps() as steps:
        reply = scripted.client.generate(prompt_for("user"), stop="\nUser:")
        scripted.settle()
    assert (reply.text, len(reply.token_ids)) == ("Hi", 4)
    assert (reply.summary.finish_reason, reply.summary.matched_stop) == ("stop", "\nUser:")
    assert steps.count <= 5  # `generate` asks whether to stop before it hands over the token


@pytest.mark.parametrize(("limit", "reason"), [(10, "eos"), (3, "max_tokens")])
def test_the_start_of_a_stop_is_flushed_at_the_end(scripted, limit, reason):
    reply = both_ways(scripted, prompt_for("the_end"), stop="END", max_new_tokens=limit)
    assert (reply.text, reply.summary.finish_reason, reply.summary.matched_stop) == ("the EN", reason, "")


@pytest.mark.parametrize(
    ("stops", "text", "matched"),
    [
        (["r:", "more", "ser: m"], "Hi\nU", "ser: m"),
        (["Us", "\nUser:"], "Hi", "\nUser:"),
        (["Us", "\nUsed"], "Hi\n", "Us"),
    ],
)
def test_the_stop_that_starts_first_wins(scripted, stops, text, matched):
    reply = both_ways(scripted, prompt_for("user"), stop=stops)
    assert (reply.text, reply.summary.matched_stop) == (text, matched)


def test_stops_do_not_match_the_prompt(scripted):
    reply = both_ways(scripted, prompt_for("user"), stop=["go", "5Hi"], echo_prompt=True)
    assert (reply.text, reply.summary.finish_reason) == ("go 5Hi\nUser: more and more", "eos")


def test_a_stop_on_the_last_allowed_token_is_a_stop(scripted):
    reply = both_ways(scripted, prompt_for("user"), stop="Us", max_new_tokens=2)
    assert (reply.text, reply.summary.finish_reason) == ("Hi\n", "stop")


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        (TURN, "one", "stop"),
        (TURN + "tw", "one", "stop"),
        (TURN + "three", "onetwo", "eos"),
        ("net", "o", "stop"),
        (EOS, "onetwo", "stop"),
    ],
)
def test_a_special_token_can_be_a_stop(scripted, stop, text, reason):
    reply = both_ways(scripted, prompt_for("special"), stop=stop)
    assert (reply.text, reply.summary.finish_reason) == (text, reason)


def test_special_tokens_can_be_shown(scripted):
    assert both_ways(scripted, prompt_for("special"), skip_special_tokens=False).text == f"one{TURN}two"


def test_a_stop_token_ends_the_reply_without_its_text(scripted):
    second = scripted.client.generate(prompt_for("thai")).token_ids[1]
    reply = both_ways(scripted, prompt_for("thai"), stop_token_ids=[second])
    assert (reply.text, reply.token_ids[-1]) == ("สวัส", second)
    assert (reply.summary.finish_reason, reply.summary.matched_stop) == ("stop", "ดี")


@pytest.mark.parametrize(
    ("script", "text"),
    [("json", '{"a":1}'), ("config_end", "by config"), ("generation_end", "by generation")],
)
def test_the_end_token_of_tokenizer_config_or_generation_config_ends_the_reply(scripted, script, text):
    reply = both_ways(scripted, prompt_for(script))
    assert (reply.text, reply.summary.finish_reason) == (text, "eos")
    assert reply.token_ids[-1] in scripted.client.info().eos_token_ids


def test_ignore_eos_carries_on(scripted):
    reply = both_ways(scripted, prompt_for("config_end"), ignore_eos=True, max_new_tokens=6)
    assert (reply.text, reply.summary.finish_reason) == ("by configpast it", "max_tokens")


def test_min_new_tokens_holds_back_the_end(scripted):
    reply = both_ways(scripted, prompt_for("thai"), min_new_tokens=6, temperature=0)
    assert (len(reply.token_ids), reply.summary.finish_reason) == (7, "eos")


@pytest.mark.parametrize("prompt_tokens", [10, CONTEXT - 1])
def test_a_prompt_that_fits_runs_until_the_context_is_full(scripted, prompt_tokens):
    reply = both_ways(scripted, "0" * (prompt_tokens - 1), max_new_tokens=2**31 - 1)
    assert reply.summary.finish_reason == "context_full"
    assert len(reply.token_ids) == CONTEXT - prompt_tokens


def test_a_limit_that_just_fits_is_max_tokens(scripted):
    assert both_ways(scripted, "0" * (CONTEXT - 4), max_new_tokens=3).summary.finish_reason == "max_tokens"
