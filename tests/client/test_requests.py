"""What the arguments of a call become on the wire."""

import json
import math
import re
from fractions import Fraction

import pydantic
import pytest

import tokenwire
from tests.client.support import every_option
from tokenwire.v1 import inference_pb2 as pb

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_every_option_reaches_its_field(call, server, method):
    call(method, "Hi", **every_option.KEYWORDS)
    assert server.requests == [every_option.REQUEST]


def test_there_is_a_keyword_for_every_field_of_the_contract():
    messages = (pb.GenerateRequest, pb.SamplingParams, pb.OutputOptions, pb.Chat)
    fields = {name for message in messages for name in message.DESCRIPTOR.fields_by_name}
    options = fields - {"prompt", "chat", "messages", "token_ids", "sampling", "output"}
    options = options - {"template_kwargs_json"} | {"chat_template_kwargs"}
    assert set(tokenwire.GenerateOptions.__annotations__) == options == every_option.NAMES


@pytest.mark.parametrize("name", every_option.CONSTRAINTS)
def test_each_constraint_reaches_its_field(call, server, name):
    given, sent = every_option.CONSTRAINTS[name]
    call("stream", "Hi", **{name: given})
    assert server.requests == [pb.GenerateRequest(prompt="Hi", **{name: sent})]


def test_an_empty_constraint_is_sent_for_the_server_to_judge(client, server):
    for name, empty in {"json_schema": "", "regex": "", "choices": [], "lark_grammar": ""}.items():
        client.generate("Hi", **{name: empty})
        assert server.requests[-1].WhichOneof("constraint") == name


def test_a_schema_is_a_pydantic_model_or_json_text(client, server):
    class Size(pydantic.BaseModel):
        metres: float

    client.generate("Hi", json_schema=Size)
    client.generate(messages=HI, tools=[{"name": "measure", "parameters": Size}])
    client.generate("Hi", json_schema="{ }")
    model, tool, text = server.requests
    assert json.loads(model.json_schema) == Size.model_json_schema()
    assert tool.chat.tools[0].parameters_json_schema == model.json_schema
    assert text.json_schema == "{ }"


@pytest.mark.parametrize("tool", [every_option.TOOL, {"type": "function", "function": every_option.TOOL}])
def test_tools_are_flat_or_nested(call, server, tool):
    call("generate", messages=HI, **every_option.TOOL_KEYWORDS | {"tools": [tool]})
    call("tokenize", messages=HI, tools=[tool])
    assert server.requests[0] == every_option.TOOL_REQUEST
    assert server.requests[1].chat.tools == every_option.TOOL_REQUEST.chat.tools


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ("auto", {"mode": pb.TOOL_MODE_AUTO}),
        ("none", {"mode": pb.TOOL_MODE_NONE}),
        ("measure", {"name": "measure"}),
        ({"name": "none"}, {"name": "none"}),
        ({"type": "function", "function": {"name": "measure"}}, {"name": "measure"}),
    ],
)
def test_a_tool_choice_is_a_mode_or_a_name(client, server, choice, sent):
    client.generate(messages=HI, tool_choice=choice)
    assert server.requests[0].chat.tool_choice == pb.ToolChoice(**sent)


@pytest.mark.parametrize(
    "made",
    [
        every_option.CALL,
        tokenwire.ToolCall(**every_option.CALL),
        {"id": "c1", "name": "measure", "arguments": {"größe": 3}},
        {"id": "c1", "type": "function", "function": {"name": "measure", "arguments": '{"größe": 3}'}},
    ],
)
def test_calls_and_their_results_go_back_in_the_chat(client, server, made):
    result = {"role": "tool", "content": "4", "tool_call_id": "c1"}
    client.generate(messages=[{"role": "assistant", "content": None, "tool_calls": [made]}, result])
    assert list(server.requests[0].chat.messages) == [
        pb.Message(role=pb.ROLE_ASSISTANT, tool_calls=[every_option.CALL]),
        pb.Message(role=pb.ROLE_TOOL, content="4", tool_call_id="c1"),
    ]


@pytest.mark.parametrize("method", ["generate", "stream", "tokenize"])
def test_template_options_reach_the_chat(call, server, method):
    call(method, messages=HI, **every_option.TEMPLATE_KEYWORDS)
    assert server.requests[0].chat == every_option.TEMPLATE_CHAT


def test_tokenize_takes_no_sampling_option(client):
    with pytest.raises(TypeError, match="unknown keyword 'temperature'"):
        client.tokenize(messages=HI, temperature=0)


@pytest.mark.parametrize("keys", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]])
def test_a_message_has_a_name_and_reasoning(client, server, keys):
    message = {"role": "assistant", "content": None, "name": "Al"} | dict.fromkeys(keys, "Hm")
    client.generate(messages=[message])
    assert server.requests[0].chat.messages == [pb.Message(role=pb.ROLE_ASSISTANT, name="Al", reasoning="Hm")]


def test_a_plain_chat_holds_no_field_that_an_older_server_would_refuse(client, server):
    history = [HI[0] | {"name": None}, client.generate(messages=HI).message | {"reasoning_content": ""}]
    client.generate(messages=history, **dict.fromkeys(every_option.NAMES))
    sent = [{"role": pb.ROLE_USER, "content": "Hi"}, {"role": pb.ROLE_ASSISTANT, "content": "Hello 🦙"}]
    assert server.requests[1] == pb.GenerateRequest(chat={"messages": sent})


def test_none_is_unset(client, server):
    client.generate("Hi", messages=None, **dict.fromkeys(every_option.NAMES))
    assert server.requests == [pb.GenerateRequest(prompt="Hi")]


def test_zero_and_false_are_sent(client, server):
    client.generate("Hi", temperature=0, top_k=0, seed=0, ignore_eos=False)
    sent = {field.name: value for field, value in server.requests[0].sampling.ListFields()}
    assert sent == {"temperature": 0, "top_k": 0, "seed": 0, "ignore_eos": False}


def test_a_bare_string_is_one_stop(client, server):
    client.generate("Hi", stop="END")
    assert server.requests[0].sampling.stop == ["END"]


@pytest.mark.parametrize("method", ["generate", "stream", "tokenize"])
def test_each_kind_of_input(call, server, method):
    call(method, "Hi")
    call(method, token_ids=range(3))
    call(method, messages=[{"role": role, "content": role[0]} for role in ("system", "user", "assistant")])
    prompt, token_ids, chat = server.requests
    assert prompt.prompt == "Hi"
    assert token_ids.token_ids.ids == [0, 1, 2]
    assert [(message.role, message.content) for message in chat.chat.messages] == [
        (pb.ROLE_SYSTEM, "s"),
        (pb.ROLE_USER, "u"),
        (pb.ROLE_ASSISTANT, "a"),
    ]


def test_tokenize_takes_an_adapter(call, server):
    call("tokenize", "Hi", adapter="sql")
    call("tokenize", "Hi", adapter=None)
    with pytest.raises(TypeError, match="adapter must be a string, not int"):
        call("tokenize", "Hi", adapter=0)
    assert [request.adapter for request in server.requests] == ["sql", ""]


def test_an_empty_input_is_sent_for_the_server_to_judge(client, server):
    client.generate("")
    client.generate(messages=[])
    client.generate(token_ids=[])
    assert [request.WhichOneof("input") for request in server.requests] == ["prompt", "chat", "token_ids"]


def test_the_number_types_of_other_libraries_pass(client, server):
    class ArrayInteger:
        def __index__(self):
            return 12

    client.generate(token_ids=[ArrayInteger()], top_p=Fraction(1, 2))
    assert server.requests == [pb.GenerateRequest(token_ids={"ids": [12]}, sampling={"top_p": 0.5})]


def user_message(**changes):
    return {"prompt": None, "messages": [{"role": "user", "content": "Hi"} | changes]}


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"prompt": None}, TypeError, "exactly one of prompt, messages and token_ids; got none"),
        ({"token_ids": [1]}, TypeError, "got prompt and token_ids"),
        ({"max_tokens": 5}, TypeError, "unknown keyword 'max_tokens'; did you mean 'max_new_tokens'?"),
        ({"temprature": None}, TypeError, "did you mean 'temperature'?"),
        ({"prompt": None, "message": []}, TypeError, "did you mean 'messages'?"),
        ({"k": 2}, TypeError, "unknown keyword 'k'; the keywords are prompt, "),
        ({"n": 2}, TypeError, "a stream is one reply, so it takes no n"),
        ({"thinking": False}, TypeError, "thinking needs a chat, so pass messages="),
        (user_message() | {"thinking": "low"}, TypeError, "thinking must be True or False"),
        (user_message() | {"chat_template_kwargs": [1]}, TypeError, "chat_template_kwargs must be a mapping"),
        (user_message(reasoning_content=1), TypeError, "messages[0].reasoning_content must be a string"),
        (user_message(reasoning="a", reasoning_content="b"), ValueError, "that differ; give one"),
        ({"prompt": b"Hi"}, TypeError, "prompt must be a string, not bytes"),
        ({"prompt": [{"role": "user"}]}, TypeError, "pass a list as messages= or token_ids="),
        (
            {"prompt": "a\ud83e"},
            ValueError,
            r"prompt is not valid Unicode: it has the lone surrogate '\ud83e'",
        ),
        ({"prompt": None, "token_ids": b"ab"}, TypeError, "token_ids must be a list, not bytes"),
        ({"prompt": None, "token_ids": [1, 2**31]}, ValueError, "token_ids[1] must fit in a signed 32-bit"),
        ({"prompt": None, "messages": {"role": "user"}}, TypeError, "messages must be a list, not dict"),
        ({"prompt": None, "messages": ["Hi"]}, TypeError, "messages[0] must be a mapping"),
        ({"prompt": None, "messages": [{"role": "user"}]}, ValueError, "must have 'role' and 'content'"),
        (user_message(mood="sad"), ValueError, "messages[0] has the key 'mood'; it takes role, content, "),
        (user_message(role="robot"), ValueError, "messages[0].role must be one of 'system', 'user', "),
        (user_message(content=None), ValueError, "messages[0] must have 'role' and 'content'"),
        (user_message(content=7), TypeError, "messages[0].content must be a string, not int"),
        (user_message(tool_calls=[{"id": "a"}]), ValueError, "messages[0].tool_calls[0] must have 'name'"),
        ({"regex": "a", "choices": ["a"]}, TypeError, "got regex and choices"),
        ({"choices": "yes"}, TypeError, "choices must be a list, not str"),
        ({"regex": re.compile("a")}, TypeError, "regex must be a string, not Pattern"),
        ({"json_schema": int}, TypeError, "json_schema must be a mapping or JSON text, not type"),
        ({"json_schema": {"const": math.nan}}, ValueError, "json_schema cannot be written as JSON"),
        ({"json_schema": {"enum": {1}}}, ValueError, "json_schema cannot be written as JSON"),
        ({"tools": []}, TypeError, "tools needs a chat, so pass messages="),
        (user_message() | {"tools": {"name": "f"}}, TypeError, "tools must be a list, not dict"),
        (user_message() | {"tools": [{"name": "f", "params": {}}]}, ValueError, "has the key 'params'"),
        (user_message() | {"tools": [{"type": "web", "function": {"name": "f"}}]}, ValueError, "key 'type'"),
        (user_message() | {"tool_choice": True}, TypeError, "tool_choice must be a string"),
        ({"top_k": -(2**31) - 1}, ValueError, "top_k must fit in a signed 32-bit integer, not -2147483649"),
        ({"seed": 2**63}, ValueError, "seed must fit in a signed 64-bit integer"),
        ({"max_new_tokens": 5.0}, TypeError, "max_new_tokens must be an integer, not float (5.0)"),
        ({"top_logprobs": True}, TypeError, "top_logprobs must be an integer, not bool"),
        ({"prompt_logprobs": 5}, TypeError, "prompt_logprobs must be True or False, not int (5)"),
        ({"temperature": "0.5"}, TypeError, "temperature must be a number, not str ('0.5')"),
        ({"temperature": 10**400}, ValueError, "temperature is too large"),
        ({"stop": ["a", 1]}, TypeError, "stop[1] must be a string"),
        ({"stop_token_ids": 5}, TypeError, "stop_token_ids must be a list, not int"),
        ({"logit_bias": [(1, 2)]}, TypeError, "logit_bias must be a mapping"),
        ({"logit_bias": {"7": 1}}, TypeError, "a key of logit_bias must be an integer"),
        ({"logit_bias": {7: None}}, TypeError, "logit_bias[7] must be a number"),
        ({"truncation": "left"}, ValueError, "one of 'refuse', 'keep_start', 'keep_end', not 'left'"),
        ({"request_id": 7}, TypeError, "request_id must be a string"),
        ({"timeout": math.nan}, ValueError, "timeout must be at least 0 seconds, not nan"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_sent(client, server, keywords, error, message):
    with pytest.raises(error, match=re.escape(message)):
        client.stream(**{"prompt": "Hi"} | keywords)
    assert server.requests == []
