"""Anthropic's Messages API on the wire. Its SDK runs in tests/third_party."""

import json

import pytest

from tests.http.clients import CHAT, HELLO, MESSAGES, call, streamed_message
from tests.support.models.scripted import prompt_for
from tests.support.models.tool_models import CITY_CALL, CLOCK_CALL, PREAMBLE, TEXT, TOOLS, WEATHER, ask
from tokenwire_server.api.conversation import Message, ToolCall

COUNT = f"{MESSAGES}/count_tokens"
OFFERED = [
    {"name": "weather", "description": WEATHER["description"], "input_schema": WEATHER["parameters"]},
    {"name": "clock", "description": "The time.", "input_schema": {"type": "object"}},
]
USE = {"type": "tool_use", "id": "a", "name": "clock", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "noon"}
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks):
    return {"role": role, "content": list(blocks)}


def both_ways(server, body):
    """The message, whole and streamed."""
    return call(server, MESSAGES, body).json, streamed_message(server, body)


def test_a_message_is_grpcs_reply(llama):
    sampling = {"seed": 7, "temperature": 0.9, "top_p": 0.8, "top_k": 30}
    chat = [{"role": "system", "content": "Be brief."}, *HELLO]
    reply = llama.client.generate(messages=chat, max_new_tokens=9, adapter="team/tuned", **sampling)
    prompt = {"model": "team/tuned", "system": "Be brief.", "messages": HELLO}
    for message in both_ways(llama, prompt | sampling | {"max_tokens": 9}):
        usage = message["usage"]
        assert (message["type"], message["role"], message["model"]) == ("message", "assistant", "team/tuned")
        assert (message["content"], message["stop_reason"]) == ([text(reply.text)], "max_tokens")
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] == reply.summary.usage.prompt_tokens
        assert (usage["output_tokens"], message["tokenwire"]["seed"]) == (9, 7)
    assert call(llama, COUNT, prompt).json == {"input_tokens": reply.summary.usage.prompt_tokens}


def test_no_tokens_fill_the_cache_for_one_user(llama):
    def cached(user):
        body = {"messages": HELLO, "max_tokens": 0, "metadata": {"user_id": user}}
        message = streamed_message(llama, body)
        assert (message["content"], message["usage"]["output_tokens"]) == ([], 0)
        return message["usage"]["cache_read_input_tokens"]

    assert [cached(user) for user in ("ann", "ann", "bob")] == [0, 16, 0]


@pytest.mark.parametrize(
    ("script", "more", "said", "reason", "sequence"),
    [
        ("thai", {}, "สวัสดีครับ", "end_turn", None),
        ("thai", {"stop_sequences": ["x", "ดี"]}, "สวัส", "stop_sequence", "ดี"),
        ("thai", {"stop_sequences": ["สวัส"]}, "", "stop_sequence", "สวัส"),
        ("endless", {"max_tokens": 2}, "ticktock", "max_tokens", None),
        ("endless", {"max_tokens": 64000}, None, "model_context_window_exceeded", None),
    ],
)
def test_a_last_assistant_message_is_continued_until_a_stop(scripted, script, more, said, reason, sequence):
    body = {"messages": [*HELLO, {"role": "assistant", "content": prompt_for(script)}], **more}
    for message in both_ways(scripted, body):
        assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)
        assert said is None or message["content"] == ([text(said)] if said else [])


@pytest.mark.parametrize(
    ("script", "choice", "said", "calls"),
    [
        ("text", {"type": "auto"}, TEXT, []),
        ("preamble", None, PREAMBLE, [CITY_CALL]),
        ("two_calls", None, "", [CLOCK_CALL, CITY_CALL]),
        ("two_calls", {"type": "auto", "disable_parallel_tool_use": True}, "", [CLOCK_CALL]),
    ],
)
def test_calls_are_blocks(qwen, script, choice, said, calls):
    for message in both_ways(qwen, {"messages": ask(script), "tools": OFFERED, "tool_choice": choice}):
        blocks = [block.get("text") or (block["name"], block["input"]) for block in message["content"]]
        assert blocks == ([said] if said else []) + calls
        assert message["stop_reason"] == ("tool_use" if calls else "end_turn")


@pytest.mark.parametrize(
    ("ours", "openais"),
    [
        ({"type": "any"}, "required"),
        ({"type": "none"}, "none"),
        ({"type": "tool", "name": "clock"}, {"function": {"name": "clock"}}),
    ],
)
def test_a_tool_choice_is_openais(qwen, requests, ours, openais):
    body = {"messages": ask("text"), "max_tokens": 1}
    call(qwen, MESSAGES, body | {"tools": OFFERED, "tool_choice": ours})
    call(qwen, CHAT, body | {"tools": [{"function": tool} for tool in TOOLS], "tool_choice": openais})
    first, second = (request.input for request in requests)
    assert (first.tool_choice, first.tools[0]) == (second.tool_choice, second.tools[0])


def test_a_schema_is_enforced_under_either_name(llama):
    form = {"type": "json_schema", "schema": {"enum": ["yes"]}}
    for more in ({"output_config": {"format": form}}, {"output_format": form}):
        (block,) = call(llama, MESSAGES, {"messages": HELLO, **more}).json["content"]
        assert json.loads(block["text"]) == "yes"


def test_a_coding_agents_request(qwen, requests):
    """The shapes that Claude Code sends."""
    failed = {"type": "tool_result", "tool_use_id": "b", "content": [text("no such city")], "is_error": True}
    body = {
        "system": [text("x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"), text("Code.") | CACHED],
        "messages": [
            turn("user", text("<reminder/>")),
            {"role": "user", "content": "Time?"},
            turn(
                "assistant",
                {"type": "thinking", "thinking": "Hm.", "signature": "EqQB"},
                text(PREAMBLE) | {"citations": None},
                USE | {"caller": {"type": "direct"}},
                USE | {"id": "b", "name": "weather", "input": {"city": "東京"}},
            ),
            turn("user", failed, RESULT | {"is_error": False}, text("go 1") | CACHED),
            turn("assistant"),
        ],
        "tools": [OFFERED[0] | {"eager_input_streaming": True}, OFFERED[1] | CACHED],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": json.dumps({"device_id": "0" * 300})},
        "max_tokens": 32000,
    }
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "interleaved-thinking-2025-05-14"}
    assert call(qwen, f"{MESSAGES}?beta=true", body, headers).json["content"] == [text(TEXT)]
    calls = [ToolCall("a", "clock", "{}"), ToolCall("b", "weather", '{"city": "東京"}')]
    assert requests[0].input.messages == [
        Message("system", "Code.", []),
        Message("user", "", [], parts=["<reminder/>", "Time?"]),
        Message("assistant", PREAMBLE, calls, reasoning="Hm."),
        Message("tool", "Error: no such city", [], "b"),
        Message("tool", "noon", [], "a"),
        Message("user", "go 1", []),
    ]


def after_a_call(*blocks, use=USE):
    return {"messages": [*HELLO, turn("assistant", text("So."), use), turn("user", *blocks)]}


def saying(*blocks):
    return {"messages": [turn("user", text("Hi"), *blocks)]}


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
@pytest.mark.parametrize(
    ("change", "start"),
    [
        ({"messages": None}, "messages: is required"),
        ({"messages": []}, "messages: is empty"),
        ({"system": "word " * 500_000}, "messages: has 2500005 bytes"),
        ({"system": [{"type": "image"}]}, "system[0].type: must be 'text'"),
        (saying({"type": "document"}), "messages[0].content[1]: its type must be one of text, image,"),
        (saying({"type": "redacted_thinking"}), "messages[0].content[1]: its type must be one of"),
        (saying(USE), "messages[0].content[1]: has the type tool_use, which needs the role assistant"),
        (
            saying({"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/"}}),
            "messages[0].content[1].source.type: must be 'base64'",
        ),
        (
            saying({"type": "image", "source": {"type": "base64", "data": "?"}}),
            "messages[0].content[1].source.data: is not valid base64",
        ),
        (after_a_call(RESULT, RESULT), "messages[2].content[1].tool_use_id: names no open call"),
        (after_a_call(RESULT, use=USE | {"name": "a b"}), "messages[1].content[1].name: must be"),
        (after_a_call(RESULT | {"status": "running"}), "messages[2].content[0].status: is not supported"),
        ({"messages": [*HELLO, turn("assistant", USE)]}, "messages: the last message must be"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type: must be"),
        ({"tools": [{"name": "f", "input_schema": {"type": "array"}}]}, "tools[0].input_schema: must"),
        ({"tools": [OFFERED[0] | {"defer_loading": True}]}, "tools[0].defer_loading: is not supported"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice: a name goes with"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice: no tool is named 'f'"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking: the model's chat template has no"),
        ({"output_config": {"effort": "a b"}}, "output_config.effort: must be a word"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management: is not"),
        ({"thread": {"type": "create"}}, "thread: is not supported: the server stores no"),
        ({"container": "a"}, "container: is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_the_prompt_is_named(qwen, path, change, start):
    response = call(qwen, path, {"messages": HELLO} | change)
    assert (response.status, response.message[: len(start)]) == (400, start)
    assert (response.json["type"], response.json["error"]["type"]) == ("error", "invalid_request_error")
    assert response.headers["request-id"] == response.headers["x-request-id"]


@pytest.mark.parametrize(
    ("change", "start"),
    [
        ({"max_tokens": -1}, "max_tokens: must be at least 1"),
        ({"stop_sequences": [""]}, "stop_sequences[0]: must not be empty"),
        ({"thinking": {"type": "adaptive", "budget_tokens": -1}}, "thinking.budget_tokens: must be at least"),
        ({"output_format": {"type": "json_schema", "schema": {"not": {}}}}, "output_format: "),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "output_config.format: ",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_a_parameter_is_named_before_a_stream_begins(qwen, change, start):
    response = call(qwen, MESSAGES, {"messages": HELLO, "stream": True} | change)
    assert (response.status, response.message[: len(start)]) == (400, start)


def test_a_failure_within_a_stream_is_an_error_event(scripted):
    messages = [*HELLO, {"role": "assistant", "content": prompt_for("poison")}]
    response = call(scripted, MESSAGES, {"messages": messages, "stream": True})
    assert response.text.split("\n\n")[-2].startswith("event: error\n")
    assert response.events[-1]["error"]["type"] == "api_error"
