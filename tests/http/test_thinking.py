"""Thinking and the template's options on each route, with a scripted model that thinks."""

import pytest

from tests.http.clients import (
    CHAT,
    HELLO,
    MESSAGES,
    RESPONSES,
    call,
    openai_client,
    prompted,
    serve,
    streamed_message,
)
from tests.support.models.scripted import CLOSE, OPEN, save_thinker

THOUGHT, ANSWER = ["They", " ask", " about", " rain."], "Wet."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_thinker(tmp_path_factory.mktemp("thinker"), THOUGHT, [ANSWER])


@pytest.fixture(scope="module")
def server(folder):
    (folder / "greedy.toml").write_text("[defaults]\ntemperature = 0")
    with serve(folder, "--config", folder / "greedy.toml") as server:
        yield server


@pytest.mark.parametrize(
    ("options", "reasoning", "content"),
    [
        ({"separate_reasoning": False}, None, f"{OPEN}They ask about rain.{CLOSE}{ANSWER}"),
        ({}, "They ask about rain.", ANSWER),
        ({"max_reasoning_tokens": 2}, "They ask", ANSWER),
        ({"reasoning_effort": "none"}, None, ANSWER),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None, ANSWER),
    ],
    ids=["in_the_text", "separate", "bounded", "no_effort", "switched_off"],
)
def test_a_chats_thinking(server, options, reasoning, content):
    body = {"messages": HELLO, **options}
    message = call(server, CHAT, body).json["choices"][0]["message"]
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)
    deltas = [e["choices"][0]["delta"] for e in call(server, CHAT, body | {"stream": True}).events[:-1]]
    streamed = ["".join(delta.get(key, "") for delta in deltas) for key in ("reasoning_content", "content")]
    assert streamed == [reasoning or "", content]


def test_usage_counts_the_thinking_as_grpc_does(server):
    expected = server.client.generate(messages=HELLO, separate_reasoning=True).summary.usage.reasoning_tokens
    chat = call(server, CHAT, {"messages": HELLO, "separate_reasoning": True}).json["usage"]
    response = call(server, RESPONSES, {"input": HELLO}).json["usage"]
    assert expected >= len(THOUGHT)
    assert (
        chat["completion_tokens_details"]
        == response["output_tokens_details"]
        == {"reasoning_tokens": expected}
    )


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_what_the_template_is_given(server, key):
    messages = [HELLO[0] | {"name": "Ann"}, {"role": "assistant", key: "Hm.", "content": "It is"}]
    options = {"chat_template_kwargs": {"mood": "calm"}, "continue_final_message": True}
    body = {"messages": messages, "add_generation_prompt": False, "return_token_ids": True, **options}
    prompt_ids = call(server, CHAT, body).json["prompt_token_ids"]
    assert call(server, "/detokenize", {"tokens": prompt_ids}).json == {
        "prompt": "calm<|turn|>user Ann\nHello<|end|><|turn|>assistant\n<think>Hm.</think>It is"
    }


def test_a_responses_thinking_is_an_item_that_can_be_sent_back(server, requests):
    with openai_client(server) as client:
        with client.responses.stream(model="", input=HELLO) as stream:
            deltas = [event.delta for event in stream if event.type == "response.reasoning_text.delta"]
            streamed = stream.get_final_response()
        for response in (streamed, client.responses.create(model="", input=HELLO)):
            thought, message = response.output
            assert (thought.type, message.content[0].text) == ("reasoning", ANSWER)
            assert thought.content[0].text == "".join(deltas) == "They ask about rain."
        turns = [*HELLO, thought, message, *HELLO]
        (only,) = client.responses.create(model="", input=turns, reasoning={"effort": "none"}).output
    assert only.content[0].text == ANSWER
    _, turn, _ = requests[-1].input.messages
    assert (turn.reasoning, turn.content) == ("They ask about rain.", ANSWER)


def test_a_response_that_ends_while_thinking_has_no_message(server):
    response = call(server, RESPONSES, {"input": HELLO, "max_output_tokens": 3}).json
    items = [(item["type"], item["status"]) for item in response["output"]]
    assert (response["status"], items) == ("incomplete", [("reasoning", "incomplete")])


@pytest.mark.parametrize(
    ("thinking", "shown", "kept"),
    [
        (None, "They ask about rain.", "They ask about rain."),
        ({"type": "enabled", "budget_tokens": 2}, "They ask", "They ask"),
        ({"type": "adaptive", "display": "omitted"}, "", "They ask about rain."),
        ({"type": "disabled"}, None, ""),
    ],
    ids=["unset", "bounded", "omitted", "disabled"],
)
def test_anthropics_thinking_is_a_block_that_can_be_sent_back(server, requests, thinking, shown, kept):
    body = {"messages": HELLO, "thinking": thinking, "output_config": {"effort": "high"}}
    message = call(server, MESSAGES, body).json
    assert streamed_message(server, body)["content"] == message["content"]
    *thoughts, answer = message["content"]
    assert ([t["thinking"] for t in thoughts], answer["text"]) == ([shown] if kept else [], ANSWER)
    assert bool(message["usage"]["output_tokens_details"]["thinking_tokens"]) == bool(kept)
    call(
        server, MESSAGES, {"messages": [*HELLO, {"role": "assistant", "content": message["content"]}, *HELLO]}
    )
    assert requests[-1].input.messages[1].reasoning == kept


def test_hugging_faces_routes_keep_the_thinking(server):
    body = prompted("/generate", HELLO, details=True, do_sample=False)
    reply, events = call(server, "/generate", body).json, call(server, "/generate_stream", body).events
    assert reply["generated_text"] == events[-1]["generated_text"] == ANSWER
    assert (
        reply["details"]["reasoning"]
        == "".join(e.get("reasoning", "") for e in events)
        == "They ask about rain."
    )


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        (CHAT, {"reasoning_effort": "a b"}, "reasoning_effort: must be a word"),
        (RESPONSES, {"reasoning": {"effort": "a b"}}, "reasoning.effort: must be a word"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs: "),
        (CHAT, {"continue_final_message": True}, "continue_final_message: the last message must be"),
        (CHAT, {"messages": [HELLO[0] | {"name": "a" * 257}]}, "messages[0].name: has 257 bytes"),
        (
            CHAT,
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            "reasoning_effort: is switched both on and off",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(server, path, change, message):
    response = call(server, path, prompted(path, "Hi") | change)
    assert (response.status, response.message[: len(message)]) == (400, message)
