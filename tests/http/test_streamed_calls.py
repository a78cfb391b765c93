"""A long call comes in parts through every API, also when it is cut short."""

import json
from contextlib import closing

import pytest

from tests.http.clients import MESSAGES, openai_client, send
from tests.support.models.tool_models import LONG_CALL, TOOLS, ask

CHAT = ask("long_call")


@pytest.fixture(params=["whole", "cut"])
def limit(request, qwen):
    tokens = len(qwen.client.generate(messages=CHAT, tools=TOOLS).token_ids)
    return tokens if request.param == "whole" else tokens - 8


@pytest.fixture
def unstreamed(qwen, limit):
    reply = qwen.client.generate(messages=CHAT, tools=TOOLS, max_new_tokens=limit)
    assert bool(reply.tool_calls) != bool(reply.text)
    return reply


def read_in_step(qwen, limit, open_stream, has_arguments):
    """The model is held before its last tokens until some of the call has been read."""
    events = []
    with qwen.steps(hold_at=limit - 3) as steps:
        for event in open_stream():
            events.append(event)
            if has_arguments(event):
                steps.released.set()
    return events


def check_parts(parts, unstreamed):
    whole = json.dumps(LONG_CALL[1], ensure_ascii=False)
    assert len(parts) > 1
    assert whole.startswith("".join(parts))
    assert [call.arguments_json for call in unstreamed.tool_calls] == [whole] * ("".join(parts) == whole)


def test_grpc(qwen, limit, unstreamed):
    def stream():
        return qwen.client.stream(messages=CHAT, tools=TOOLS, max_new_tokens=limit)

    chunks = read_in_step(qwen, limit, stream, lambda chunk: chunk.tool_call_deltas)
    first, *_, last = deltas = [delta for chunk in chunks for delta in chunk.tool_call_deltas]
    check_parts([delta.arguments_json for delta in deltas], unstreamed)
    assert (first.name, first.state, last.name) == ("weather", "open", "")
    assert last.state == ("complete" if unstreamed.tool_calls else "abandoned")
    calls = [(call.id, call.arguments_json) for chunk in chunks for call in chunk.tool_calls]
    assert calls == [(first.id, call.arguments_json) for call in unstreamed.tool_calls]
    assert "".join(chunk.text for chunk in chunks) == unstreamed.text


def test_chat_completions(qwen, limit, unstreamed):
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    with openai_client(qwen) as client:

        def stream():
            return client.chat.completions.create(
                model="", messages=CHAT, tools=tools, max_tokens=limit, stream=True
            )

        events = read_in_step(qwen, limit, stream, lambda event: event.choices[0].delta.tool_calls)
    deltas = [event.choices[0].delta for event in events]
    first, *later = parts = [part for delta in deltas for part in delta.tool_calls or ()]
    check_parts([part.function.arguments for part in parts], unstreamed)
    assert (first.index, first.type, first.function.name, len(first.id)) == (0, "function", "weather", 9)
    assert {(part.index, part.id, part.function.name) for part in later} == {(0, None, None)}
    assert "".join(delta.content for delta in deltas) == unstreamed.text
    assert events[-1].choices[0].finish_reason == ("tool_calls" if unstreamed.tool_calls else "length")


def test_responses(qwen, limit, unstreamed):
    tools, more = [{"type": "function", **tool} for tool in TOOLS], "response.function_call_arguments.delta"
    with openai_client(qwen) as client:

        def stream():  # the helper, which keeps its own list of the items
            with client.responses.stream(
                model="", input=CHAT, tools=tools, max_output_tokens=limit
            ) as helper:
                yield from helper

        events = read_in_step(qwen, limit, stream, lambda event: event.type == more)
    parts = [event.delta for event in events if event.type == more]
    (item,) = events[-1].response.output
    assert [event.item.id for event in events if event.type == "response.output_item.done"] == [item.id]
    if unstreamed.tool_calls:
        check_parts(parts, unstreamed)
        assert (item.type, item.arguments) == ("function_call", "".join(parts))
    else:
        assert (events[-1].type, item.content[0].text) == ("response.incomplete", unstreamed.text)


def messages_events(qwen, limit, **more):
    tools = [{"name": tool["name"], "input_schema": tool.get("parameters", {})} for tool in TOOLS]
    body = {"messages": CHAT, "tools": tools, "max_tokens": limit, "stream": True} | more
    with closing(send(qwen, MESSAGES, body)) as connection:
        yield from (json.loads(line[5:]) for line in connection.getresponse() if line.startswith(b"data:"))


def partial_json(event):
    return event.get("delta", {}).get("partial_json")


def test_anthropics_messages(qwen, limit, unstreamed):
    events = read_in_step(qwen, limit, lambda: messages_events(qwen, limit), partial_json)
    check_parts([*filter(None, map(partial_json, events))], unstreamed)
    assert events[-2]["delta"]["stop_reason"] == ("tool_use" if unstreamed.tool_calls else "max_tokens")


def test_anthropics_stream_fails_if_a_begun_call_ends_short_of_a_limit(qwen):
    tokens = len(qwen.client.generate(messages=CHAT, tools=TOOLS, stop=["148"]).token_ids)
    *_, last = events = read_in_step(
        qwen, tokens, lambda: messages_events(qwen, 1000, stop_sequences=["148"]), partial_json
    )
    assert any(map(partial_json, events))
    assert "did not finish a tool call" in last["error"]["message"]
