"""What the model is given: templates, start tokens and truncation."""

import shutil

import pytest

from tests.support.devices import PATHS
from tests.support.models.scripted import CONTEXT
from tests.support.server import Server
from tokenwire import InvalidRequestError

REJECTS_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)
SKIPS_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)


def chat(*turns, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    return messages + [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]


def seen_by_model(server, *prompt, **options):
    reply = server.client.generate(*prompt, prompt_logprobs=True, **{"max_new_tokens": 1, **options})
    return b"".join(entry.token_bytes for entry in reply.prompt_logprobs).decode(), reply.summary.usage


@pytest.mark.parametrize(
    ("source", "rendered"),
    [
        ({"prompt": "hi"}, "<s>hi"),
        ({"prompt": "<s>hi"}, "<s>hi"),
        ({"messages": chat("hi")}, "<s><|turn|>user\nhi<|end|><|turn|>assistant\n"),
        ({"messages": chat("{{ 1 + 1 }}")}, "<s><|turn|>user\n{{ 1 + 1 }}<|end|><|turn|>assistant\n"),
        ({"token_ids": [108, 109]}, "hi"),
    ],
)
def test_there_is_one_start_token_and_tokenize_shows_what_the_model_sees(scripted, source, rendered):
    tokenized = scripted.client.tokenize(**source)
    assert tokenized.rendered_prompt == b"".join(tokenized.token_bytes).decode() == rendered
    text, usage = seen_by_model(scripted, **source)
    assert (text, usage.prompt_tokens) == (rendered, len(tokenized.token_ids))


def test_a_prompt_is_tokenized_without_special_tokens(scripted):
    assert scripted.client.tokenize("hi", add_special_tokens=False).rendered_prompt == "hi"
    with pytest.raises(InvalidRequestError, match="add_special_tokens: can be false only for a prompt"):
        scripted.client.tokenize(messages=chat("hi"), add_special_tokens=False)


@pytest.mark.parametrize(("truncation", "kept"), [(None, "ef"), ("keep_start", "ab")])
def test_a_prompt_is_cut_to_a_length_and_its_ids_are_returned(scripted, truncation, kept):
    options = {"max_prompt_tokens": 3, "truncation": truncation, "max_new_tokens": 2, "ignore_eos": True}
    first, *rest = scripted.client.stream("abcdef", return_prompt_token_ids=True, **options)
    assert first.prompt_token_ids == scripted.client.tokenize(kept).token_ids
    assert not any(chunk.prompt_token_ids for chunk in [*rest, scripted.client.generate("abcdef", **options)])


def test_a_prompt_is_scored_alone(tiny):
    expected = tiny.client.generate("Once", max_new_tokens=1, prompt_logprobs=True).prompt_logprobs
    reply = tiny.client.generate("Once", prompt_only=True, prompt_logprobs=True, top_logprobs=0)
    assert [entry.logprob for entry in reply.prompt_logprobs] == [entry.logprob for entry in expected]
    assert (reply.text, reply.token_ids, reply.logprobs) == ("", (), ())
    assert (reply.summary.finish_reason, reply.summary.usage.completion_tokens) == ("max_tokens", 0)
    tiny.settle()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_prompt_tokens": 0}, "max_prompt_tokens: must be at least 1"),
        ({"max_prompt_tokens": 3, "truncation": "refuse"}, "max_prompt_tokens: cannot go with"),
        ({"prompt_only": True, "max_new_tokens": 3}, "sampling.max_new_tokens: must not be set"),
    ],
)
def test_options_of_the_prompt_that_cannot_be_met(scripted, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        scripted.client.generate("hi", **options)


@pytest.mark.parametrize(
    ("template", "rendered"),
    [
        (REJECTS_SYSTEM, "[user]user\n\nQ1[assistant]A1[user]Q2[assistant]"),
        (SKIPS_SYSTEM, "[user]user\n\nQ1[assistant]A1[user]Q2[assistant]"),
        (None, "<s>User: user\n\nQ1\nAssistant: A1\nUser: Q2\nAssistant:"),
    ],
    ids=["rejects", "skips", "none"],
)
def test_system_text_joins_the_first_user_turn(checkpoints, path, tmp_path, template, rendered):
    folder = shutil.copytree(checkpoints["scripted"], tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    if template:
        (folder / "chat_template.jinja").write_text(template)
    with Server(folder, *PATHS[path]) as server:
        # The word is in the rendered text anyway, which must not pass for the system text being there.
        assert seen_by_model(server, messages=chat("Q1", "A1", "Q2", system="user"))[0] == rendered
        assert server.client.info().has_chat_template == bool(template)


@pytest.mark.parametrize(("truncation", "kept"), [("keep_start", "<s>abcde"), ("keep_end", "<s>vwxyz")])
def test_truncation_leaves_room_and_keeps_the_start_token(scripted, truncation, kept):
    prompt = "abcde" + "-" * 190 + "vwxyz"
    text, usage = seen_by_model(scripted, prompt, truncation=truncation, max_new_tokens=CONTEXT - 6)
    assert (text, usage.prompt_tokens, usage.truncated_prompt_tokens) == (kept, 6, 195)


def test_a_short_prompt_is_not_truncated(scripted):
    text, usage = seen_by_model(scripted, "abc", truncation="keep_end", max_new_tokens=CONTEXT - 4)
    assert (text, usage.truncated_prompt_tokens) == ("<s>abc", 0)


def test_a_chat_loses_its_oldest_whole_turns(scripted):
    messages = chat("old " * 9, "A1", "Q2", "A2", "Q3", system="Rules")
    text, usage = seen_by_model(scripted, messages=messages, truncation="keep_end", max_new_tokens=20)
    shorter = scripted.client.tokenize(messages=chat("Q2", "A2", "Q3", system="Rules"))
    assert text == shorter.rendered_prompt
    whole = scripted.client.tokenize(messages=messages)
    assert usage.truncated_prompt_tokens == len(whole.token_ids) - len(shorter.token_ids)


@pytest.mark.parametrize(
    ("options", "field", "cause"),
    [
        ({"messages": chat("hi"), "truncation": "keep_start"}, "truncation", "use KEEP_END"),
        ({"messages": chat("x" * 99), "truncation": "keep_end", "max_new_tokens": 1}, "chat", "below 118"),
        ({"prompt": "abc", "truncation": "keep_end", "max_new_tokens": CONTEXT}, "prompt", "below 2 tokens"),
    ],
)
def test_truncation_that_cannot_work_is_refused(scripted, options, field, cause):
    with pytest.raises(InvalidRequestError, match=cause) as caught:
        scripted.client.generate(**options)
    assert caught.value.field == field
