"""Each example config on a tiny stand-in: its prompt, its defaults, its text and its handler's JSON."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from tests.http.clients import call
from tests.support.models.checkpoints import CONTEXT
from tests.support.models.reference import Reference
from tests.support.models.scripted import prompt_for
from tests.support.models.tokenizers import byte_level
from tests.support.server import Server
from tokenwire import InvalidRequestError

EXAMPLES = Path(__file__).parents[2] / "examples"
LIKE_GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    "<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|turn|>model{{ '\\n' }}"
)


# What callers send out of habit. Each handler read a few of these, and passed over the rest.
HABITS = {
    "top_p": 0.5,
    "top_k": 40,
    "use_cache": True,
    "num_return_sequences": 1,
    "early_stopping": True,
    "pad_token_id": 1,
    "stop_sequences": None,
}


def serve(example, folder, *flags):
    return Server(folder, "--config", EXAMPLES / f"{example}.toml", "--http-listen", "127.0.0.1:0", *flags)


def post(server, inputs, **parameters):
    body = {"inputs": inputs, "parameters": HABITS | parameters, "options": {"wait_for_model": True}}
    return call(server, "/", body)


def overridden(response):
    return json.loads(response.headers["x-tokenwire"])["overridden"]


def defaults_of(server):
    sampling = server.client.info().default_sampling
    return (
        sampling.max_new_tokens,
        sampling.temperature,
        sampling.top_p,
        sampling.top_k,
        sampling.repetition_penalty,
    )


def start_script(server, script):
    """Makes the scripted model begin that script after any prompt, and play it to its end."""
    first = server.client.generate(
        token_ids=byte_level().encode(prompt_for(script)), max_new_tokens=1
    ).token_ids[0]
    # The bias beats what follows a token that no script has, and loses to a script.
    return {"logit_bias": {first: 35}, "temperature": 0}


def test_chat_transcript(checkpoints):
    turns = [("system", "Be kind."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Bye")]
    messages = [{"role": role, "content": content} for role, content in turns]
    with serve("chat-transcript", checkpoints["scripted"]) as server:
        assert defaults_of(server) == (512, 0.7, 1, 50, 1)
        rendered = server.client.tokenize(messages=messages).rendered_prompt
        assert rendered == "<s>User: Be kind.\n\nHi\nAssistant: Hello\nUser: Bye\nAssistant:"
        options = start_script(server, "padded")
        assert server.client.generate(messages=messages, **options).text == "yes  sir"
        assert (
            "".join(chunk.text for chunk in server.client.stream(messages=messages, **options)) == "yes  sir"
        )
        assert (
            server.client.generate(messages=messages, max_new_tokens=2, **options).summary.finish_reason
            == "max_tokens"
        )


def test_chat_transcript_over_http(checkpoints):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"messages": messages, "max_tokens": 12, "temperature": 0}
    with serve("chat-transcript", checkpoints["llama"], "--model-name", "gpt-3.5-turbo") as server:
        expected = Reference(checkpoints["llama"]).answer({"prompt": "User: Hi\nAssistant:"}).text.strip()
        for unread in ({}, {"inputs": "", "parameters": {}}, {"model": "gpt-3.5-turbo", "stream": False}):
            reply = call(server, "/", body | unread).json
            assert (reply["object"], reply["model"]) == ("chat.completion", "gpt-3.5-turbo")
            (choice,) = reply["choices"]
            assert (choice["message"]["role"], choice["message"]["content"]) == ("assistant", expected)
            assert (choice["index"], choice["finish_reason"]) == (0, "length")
        assert call(server, "/", {"messages": messages}).status == 200


def test_the_checkpoint_fills_in_what_a_config_leaves_unset(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["scripted"], tmp_path / "model")
    saved = '{"do_sample": true, "temperature": 0.3, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.2}'
    (folder / "generation_config.json").write_text(saved)
    with serve("chat-transcript", folder) as unset, serve("single-turn", folder) as all_set:
        assert defaults_of(unset) == (512, 0.7, 0.8, 20, 1.2)
        assert defaults_of(all_set) == (128, 1, 1, 50, 1)


def test_single_turn(checkpoints):
    with serve("single-turn", checkpoints["scripted"]) as server:
        assert defaults_of(server) == (128, 1, 1, 50, 1)
        assert (
            server.client.tokenize("a {prompt} {0}").rendered_prompt == "<s>User: a {prompt} {0}\nAssistant:"
        )
        reply = server.client.generate("Hello", stop="never", **start_script(server, "user"))
        assert (reply.text, reply.summary.matched_stop, len(reply.token_ids)) == ("Hi", "\nUser:", 4)
        assert server.client.generate("Hello", **start_script(server, "padded")).text == "yes  sir"


def test_single_turn_over_http(checkpoints):
    reference = Reference(checkpoints["llama"])
    expected = reference.answer({"prompt": "User: Hello\nAssistant:"}, repetition_penalty=1.2).text.strip()
    parameters = {"max_new_tokens": 12, "temperature": 0.9, "repetition_penalty": 1.2, "do_sample": False}
    with serve("single-turn", checkpoints["llama"]) as server:
        response = post(server, "Hello", return_full_text=True, **parameters)
        assert (response.json, overridden(response)) == ({"response": expected}, ["output.echo_prompt"])
        assert call(server, "/", {"inputs": "Hello"}).json.keys() == {"response"}


def test_truncation_keeps_the_wording_around_a_prompt(checkpoints):
    with Server(checkpoints["scripted"], "--prompt-template", "User: {prompt}\nAssistant:") as server:
        for truncation, kept in (("keep_start", "abcd"), ("keep_end", "wxyz")):
            options = {"truncation": truncation, "max_new_tokens": 74, "echo_prompt": True}
            reply = server.client.generate("abcd" + "-" * 200 + "wxyz", **options)
            assert reply.text == f"User: {kept}\nAssistant:"


def test_shop_assistant(fine_tunes, tmp_path):
    folder = shutil.copytree(fine_tunes["gemma2_lora"].folder, tmp_path / "adapter")
    base = shutil.copytree(fine_tunes["gemma2"].folder, tmp_path / "base")
    (base / "chat_template.jinja").write_text(LIKE_GEMMA)
    system = tomllib.loads((EXAMPLES / "shop-assistant.toml").read_text(encoding="utf-8"))["system_prompt"]
    rendered = f"<s><|turn|>user\n{system}\n\nبشحال؟<|end|><|turn|>model\n"
    with serve("shop-assistant", folder, "--base-model", base) as server:
        assert defaults_of(server) == (300, 0.7, 0.95, 50, 1.1)
        assert server.client.tokenize("بشحال؟").rendered_prompt == rendered
        own = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        assert f"{system}\n\nBe brief.\n\nHi" in server.client.tokenize(messages=own).rendered_prompt
        reply = server.client.generate("بشحال؟", temperature=0, max_new_tokens=12)
        unread = {"do_sample": True, "repetition_penalty": 1.5, "return_full_text": True}
        response = post(server, "بشحال؟", temperature=0, max_new_tokens=12, **unread)
        assert call(server, "/", {"inputs": "بشحال؟"}).json.keys() == {"generated_text"}
    assert response.json == {"generated_text": reply.text}
    assert overridden(response) == ["sampling.top_p", "sampling.repetition_penalty", "output.echo_prompt"]
    reference = Reference(base)
    reference.model.load_adapter(str(folder))
    expected = reference.answer({"prompt": rendered.removeprefix("<s>")}, repetition_penalty=1.1)
    assert (list(reply.token_ids), reply.text) == (expected.token_ids, expected.text.strip())


def test_greedy_only(checkpoints):
    prompt = "<tool>" + "The tide was out. " * 20
    with serve("greedy-only", checkpoints["resized"]) as server:
        assert defaults_of(server) == (512, 0, 1, 50, 1)
        info = server.client.info()
        assert set(info.fixed) == {"sampling.temperature", "output.echo_prompt"}
        assert info.default_truncation == "keep_start"
        reply = server.client.generate(prompt, temperature=1.5, max_new_tokens=12)
        assert server.client.generate("Hi", temperature=0, max_new_tokens=1).summary.overridden == ()
        with pytest.raises(InvalidRequestError, match="shorten it or set truncation"):
            server.client.generate(messages=[{"role": "user", "content": prompt}])
        for unread in ({"do_sample": True}, {"temperature": 1.5, "return_full_text": True}):
            response = post(server, prompt, max_new_tokens=12, **unread)
            assert response.json == [{"generated_text": reply.text}]
            assert "sampling.temperature" in overridden(response)
        assert json.loads(response.headers["x-tokenwire"])["truncated_prompt_tokens"] == 362 - (CONTEXT - 12)
    expected = Reference(checkpoints["resized"]).answer(
        {"prompt": prompt[: len("<tool>") + CONTEXT - 12 - 2]}
    )
    assert (list(reply.token_ids), reply.text) == (expected.token_ids, expected.text.strip())
    assert reply.summary.overridden == ("sampling.temperature",)
    assert reply.summary.usage.truncated_prompt_tokens == 362 - (CONTEXT - 12)


@pytest.mark.parametrize("name", ["qlora", "nf4"])
def test_qlora_completion(fine_tunes, name):
    expected = fine_tunes[name].answers[0]
    with serve("qlora-completion", fine_tunes[name].folder) as server:
        assert defaults_of(server) == (256, 0.7, 0.9, 50, 1.1)
        assert list(server.client.tokenize("مرحبا <tool>📦").token_ids) == expected.prompt_ids
        reply = server.client.generate(
            "مرحبا <tool>📦", temperature=0, repetition_penalty=1, max_new_tokens=12
        )
        parameters = {"max_new_tokens": 12, "temperature": 0.7, "repetition_penalty": 1, "do_sample": False}
        response = post(server, "مرحبا <tool>📦", return_full_text=False, **parameters)
    assert reply.text == "مرحبا <tool>📦" + expected.text
    assert (response.json, overridden(response)) == ({"generated_text": reply.text}, ["output.echo_prompt"])
