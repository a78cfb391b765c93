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
