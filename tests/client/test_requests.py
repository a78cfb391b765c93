"""What the arguments of a call become on the wire."""

import math
import re
from fractions import Fraction

import pytest

import tokenwire
from tests.client import every_option
from tokenwire.v1 import inference_pb2 as pb


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_every_option_reaches_its_field(call, server, method):
    call(method, "Hi", **every_option.KEYWORDS)
    assert server.requests == [every_option.REQUEST]


def test_there_is_a_keyword_for_every_field_of_the_contract():
    messages = (pb.GenerateRequest, pb.SamplingParams, pb.OutputOptions)
    fields = {name for message in messages for name in message.DESCRIPTOR.fields_by_name}
    options = fields - {"prompt", "chat", "token_ids", "sampling", "output"}
    assert set(tokenwire.GenerateOptions.__annotations__) == options == set(every_option.KEYWORDS)


def test_none_is_unset(client, server):
    client.generate("Hi", messages=None, **dict.fromkeys(every_option.KEYWORDS))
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
        ({"n": 2}, TypeError, "unknown keyword 'n'; the keywords are prompt, "),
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
        ({"prompt": None, "messages": [{"role": "user"}]}, ValueError, "and 'content', not ['role']"),
        (user_message(name="Al"), ValueError, "messages[0] must have exactly the keys 'role' and 'content'"),
        (user_message(role="tool"), ValueError, "messages[0].role must be one of 'system', 'user', "),
        (user_message(content=None), TypeError, "messages[0].content must be a string, not NoneType"),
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
