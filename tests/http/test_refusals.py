"""A body that cannot be served is refused, with the field as the body spells it."""

import json

import openai
import pytest

from tests.http.clients import (
    CHAT,
    COMPLETIONS,
    HELLO,
    RESPONSES,
    call,
    finish,
    openai_client,
    prompted,
    send,
)
from tokenwire_server.api import limits
from tokenwire_server.api.limits import MAX_REQUEST_BYTES

IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
CACHED = {"cache_control": {"type": "ephemeral"}}
NO_SUCH_TYPE = {"name": "a", "schema": {"type": "text"}}


def tools(**function):
    return {"tools": [{"type": "function", "function": function}]}


def with_call(**function):
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": [{"function": function}]}]}


def parameters(**values):
    return {"parameters": values}


CHAT_FAULTS = [
    ({"verbosity": "low"}, "verbosity: is not supported"),
    ({"audio": {"voice": "a"}}, "audio: is not supported"),
    ({"stream_options": {"chunk_size": 2}}, "stream_options.chunk_size: is not supported"),
    # The service's own names, which are not this body's.
    ({"max_new_tokens": 3}, "max_new_tokens: is not supported"),
    ({"regex": "a"}, "regex: is not supported"),
    ({"messages": None}, "messages: is required"),
    ({"messages": []}, "messages: is empty"),
    ({"messages": ["Hi"]}, "messages[0]: must be an object"),
    ({"messages": HELLO * 4097}, "messages: has 4097 entries, and the limit is 4096"),
    ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role: must be 'system', "),
    ({"messages": [{"role": "user"}]}, "messages[0].content: is required"),
    ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content: must be a string or a list"),
    (
        {"messages": [{"role": "user", "content": [IMAGE]}]},
        "messages[0].content[0].image_url.url: must be a data",
    ),
    ({"messages": [*HELLO, HELLO[0] | {"prefix": True}]}, "messages[1].prefix: is not supported"),
    (
        {"messages": [{"role": "assistant", "reasoning": "a", "reasoning_content": "b"}]},
        "messages[0].reasoning: differs from reasoning_content",
    ),
    ({"chat_template_kwargs": "{}"}, "chat_template_kwargs: must be an object"),
    ({"add_generation_prompt": False}, "add_generation_prompt: must be the opposite of continue_final"),
    ({"top_k": -2}, "top_k: must be at least 0"),
    ({"typical_p": 2}, "typical_p: must be from 0 to 1"),
    ({"max_reasoning_tokens": -1}, "max_reasoning_tokens: must be at least 0"),
    ({"structured_outputs": {}}, "structured_outputs: takes one of json, regex, choice and grammar"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs: takes one of"),
    ({"structured_outputs": {"choice": []}}, "structured_outputs.choice: is empty"),
    ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex: "),
    ({"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs.grammar: "),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs.json: is not valid JSON"),
    (
        {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
        "structured_outputs: cannot go with response_format",
    ),
    (
        {"messages": [{"role": "tool", "content": "a", "tool_call_id": "x"}]},
        "messages[0].tool_call_id: names no",
    ),
    (with_call(name="a", arguments="{"), "messages[1].tool_calls[0].function.arguments: is not valid JSON"),
    (tools(name="a b"), "tools[0].function.name: must be 1 to 128"),
    (tools(name="a", parameters={"type": "string"}), "tools[0].function.parameters: must describe an object"),
    (tools(name="a"), "tools: "),
    ({"tool_choice": "any"}, 'tool_choice: must be "auto"'),
    ({"tool_choice": {"type": "custom", "function": {"name": "a"}}}, 'tool_choice: must be "auto"'),
    ({"tool_choice": {"function": {"name": "a", "strict": True}}}, 'tool_choice: must be "auto"'),
    ({"tool_choice": {"function": {"name": "a"}}}, "tool_choice: no tool is named 'a'"),
    ({"temperature": "1"}, "temperature: must be a valid number"),
    ({"temperature": -1}, "temperature: must be from 0 to 100, got -1"),
    ({"temperature": 10**400}, "temperature: must be"),
    ({"max_tokens": True}, "max_tokens: must be a valid integer"),
    ({"max_tokens": 0}, "max_tokens: must be at least 1"),
    ({"max_completion_tokens": 0}, "max_completion_tokens: must be at least 1"),
    ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens: differs from max_completion_tokens"),
    ({"max_tokens": 1, "min_tokens": 2}, "min_tokens: 2 is more than max_tokens"),
    ({"seed": 2**63}, "seed: must be less than"),
    ({"n": 1025}, "n: must be less than or equal to 1024"),
    ({"stop": 1}, "stop: must be a string or a list of strings"),
    ({"stop": ["a", ""]}, "stop[1]: must not be empty"),
    ({"stop": ["a"] * 65}, "stop: has 65 entries"),
    ({"stop_token_ids": [2**70]}, "stop_token_ids: "),
    ({"logit_bias": {"the": 1}}, "logit_bias: must map token ids to numbers"),
    ({"logit_bias": {"7": 101}}, "logit_bias[7]: must be from -100 to 100"),
    ({"top_logprobs": 2}, "top_logprobs: needs logprobs to be true"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs: must be from 0 to 20"),
    ({"truncation": "keep_start"}, "truncation: a chat must keep its last turn"),
    ({"response_format": {"type": "json_schema"}}, "response_format: type 'json_schema' takes one of"),
    ({"response_format": {"type": "text", "value": "a"}}, "response_format: type 'text' takes no"),
    ({"response_format": {"type": "json_schema", "json_schema": NO_SUCH_TYPE}}, "response_format: "),
]
COMPLETION_FAULTS = [
    ({"suffix": "end"}, "suffix: is not supported"),
    ({"best_of": 2}, "best_of: is not supported"),
    ({"max_tokens": 0}, "max_tokens: must be at least 1"),
    ({"prompt": None}, "prompt: is required"),
    ({"prompt": []}, "prompt: is empty"),
    ({"prompt": [1, True]}, "prompt: must be text, a list of token ids"),
    ({"prompt": [2**70]}, "prompt: "),
    ({"prompt": [-1]}, "prompt: "),
    ({"prompt": ["a", "b" * 300], "n": 2}, "prompt[1]: has 301 tokens"),
    ({"prompt": ["a"] * 1025}, "prompt: has 1025 replies in all, and the limit is 1024"),
    ({"prompt": ["a"] * 2, "n": 513}, "n: has 1026 replies in all"),
    ({"logprobs": 21}, "logprobs: must be from 0 to 20"),
]
ROOT_FAULTS = [
    ({"prompt": "a"}, "prompt: is not supported"),
    ({"max_new_tokens": 3}, "max_new_tokens: is not supported"),
    ({"inputs": None}, "inputs: is required"),
    ({"inputs": ""}, "inputs: is empty"),
    ({"inputs": ["a", 5]}, "inputs: must be text, or a list of texts"),
    ({"inputs": [{"role": "user"}]}, "inputs[0].content: is required"),
    ({"inputs": [{"role": "tool", "content": "a"}]}, "inputs[0].tool_call_id: names no"),
    ({"messages": HELLO, "parameters": {}}, "inputs: is not supported"),
    ({"options": {"use_gpu": True}}, "options.use_gpu: is not supported"),
    (parameters(num_beams=4), "parameters.num_beams: must be 1: beam search needs"),
    (parameters(max_length=20), "parameters.max_length: is not supported"),
    (parameters(truncation="all"), "parameters.truncation: must be one of refuse, keep_start, keep_end"),
    (parameters(top_p=2), "parameters.top_p: must be from 0 to 1"),
    (parameters(max_new_tokens=0), "parameters.max_new_tokens: must be at least 1"),
    (parameters(grammar={"type": "regex", "value": "("}), "parameters.grammar: "),
    (parameters(structured_outputs={"choice": []}), "parameters.structured_outputs.choice: is empty"),
    (parameters(truncate=0), "parameters.truncate: must be greater than or equal to 1"),
    (parameters(truncate=9, truncation="refuse"), "parameters.truncate: cannot go with"),
    ({"inputs": HELLO, **parameters(truncate=3, max_new_tokens=1)}, "inputs: cannot be cut below"),
    ({"inputs": [HELLO[0] | {"prefix": True}]}, "inputs[0].prefix: is not supported"),
    ({"inputs": [-1]}, "inputs: token id -1 is not in"),
]
CALL_ITEM = {"type": "function_call", "call_id": "c", "name": "a", "arguments": "{}"}
RESPONSE_FAULTS = [
    ({"previous_response_id": "resp_1"}, "previous_response_id: is not supported"),
    ({"background": True}, "background: is not supported"),
    ({"include": ["message.output_text.logprobs"]}, "include: is not supported"),
    ({"input": None}, "input: is required"),
    ({"input": 1}, "input: must be a string or a list of items"),
    ({"input": []}, "input: is empty"),
    ({"input": ["Hi"]}, "input[0]: must be an object"),
    ({"input": HELLO * 4097}, "input: has 4097 entries, and the limit is 4096"),
    ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]: its type must be one of message, "),
    ({"input": [{"type": []}]}, "input[0]: its type must be one of message, "),
    (
        {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
        "input[0].content[0].image_url: is required",
    ),
    ({"input": [{"type": "reasoning", "encrypted_content": "a"}]}, "input[0].encrypted_content: is not"),
    (
        {"instructions": "a", "input": [*HELLO, CALL_ITEM, CALL_ITEM | {"arguments": "{"}]},
        "input[2].arguments: is not valid JSON",
    ),
    (
        {"input": [CALL_ITEM, CALL_ITEM, {"type": "function_call_output", "call_id": "x", "output": "a"}]},
        "input[2].call_id: names no",
    ),
    ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name: must be 1 to 128"),
    ({"tool_choice": {"type": "function"}}, 'tool_choice: must be "auto"'),
    ({"max_output_tokens": 0}, "max_output_tokens: must be at least 1"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format: a schema goes with type 'json_schema'"),
    ({"text": {"format": {"type": "json_schema", **NO_SUCH_TYPE}}}, "text.format: "),
]
FAULTS_BY_PATH = {
    CHAT: CHAT_FAULTS,
    COMPLETIONS: COMPLETION_FAULTS,
    "/": ROOT_FAULTS,
    RESPONSES: RESPONSE_FAULTS,
}
FAULTS = [
    pytest.param(path, change, message, id=f"{path} {message:.50}")
    for path, faults in FAULTS_BY_PATH.items()
    for change, message in faults
]


@pytest.mark.parametrize(("path", "change", "message"), FAULTS)
def test_a_fault_is_named(llama, path, change, message):
    response = call(llama, path, prompted(path, "Hi") | change)
    assert (response.status, response.message[: len(message)]) == (400, message)
    if path == "/":
        assert response.json == {"error": response.message, "error_type": "validation"}
    else:
        assert response.json["error"]["param"] == message.partition(":")[0]
    llama.settle()


def test_openais_client_reads_a_refusal_even_of_a_stream(llama):
    with openai_client(llama) as client, pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny", messages=HELLO, top_p=2, stream=True)
    error = caught.value
    assert (error.type, error.param, error.code) == ("invalid_request_error", "top_p", None)
    assert error.request_id


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
@pytest.mark.parametrize("length", [300, 2**18 + 1], ids=["tokens", "bytes"])
def test_a_prompt_that_is_too_long_has_openais_code(llama, path, length):
    response = call(llama, path, prompted(path, "a" * length, stream=True))
    assert (response.status, response.json["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("path", "idle"),
    [
        (
            CHAT,
            {"store": False, "metadata": {}, "modalities": ["text"], "service_tier": "auto", "audio": None},
        ),
        (
            CHAT,
            {"tools": [], "tool_choice": "none", "stop": [], "logit_bias": {}, "n": None, "unheard_of": None},
        ),
        (CHAT, {"store": True, "metadata": {"run": "7"}, "prompt_cache_retention": "24h", **CACHED}),
        (CHAT, {"chat_template_kwargs": {}, "add_generation_prompt": True, "service_tier": "flex"}),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", **CACHED}]}]}),
        (CHAT, {"messages": [{"role": "user", "content": "Hi", "reasoning_content": "", **CACHED}]}),
        (COMPLETIONS, {"best_of": 1, "suffix": "", "logprobs": None, "echo": False}),
        ("/", {"best_of": 1, "num_beams": 1, "typical_p": 1.0, "watermark": False, "truncate": None}),
    ],
)
def test_null_and_neutral_values_change_nothing(llama, path, idle):
    def answer(**more):
        reply = call(llama, path, prompted(path, "Hi", seed=1, max_tokens=5, **more)).json
        return reply[0] if path == "/" else reply["choices"]

    assert answer(**idle) == answer()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "is not valid JSON"),
        (b'{"inputs": "a",}', "is not valid JSON"),
        (b'{"inputs": NaN}', "NaN is not a finite number"),
        (b'{"inputs": "\\ud800"}', "is not valid JSON"),
        (b'{"inputs": [{"\\ud800": 1}]}', "is not valid JSON"),
        (b"[]", "must be a JSON object"),
        ('{"inputs": "é"}'.encode("latin-1"), "is not UTF-8: byte 12 is invalid"),
        (
            b"[" + b",".join([b"9" * 4000] * 3000) + b"]",
            "has 4000 digits in an integer, and the limit is 500",
        ),
        (b"[" * 5000, "is nested more than 100 levels deep"),
        (b"[" + b"0," * 2**20 + b"0]", "has 1048577 commas and brackets, and the limit is 1048576"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_body_that_is_not_a_json_object(llama, body, message):
    response = call(llama, "/", body)
    assert (response.status, response.message[:5]) == (400, "body:")
    assert message in response.message


def test_the_largest_body_and_one_byte_more(llama):
    body = json.dumps(prompted(COMPLETIONS, "Hi", max_tokens=1)).encode("utf-8-sig").ljust(MAX_REQUEST_BYTES)
    assert call(llama, COMPLETIONS, body).status == 200
    for too_large in (body + b" ", iter([body, b" "])):  # the second has no content-length
        response = call(llama, COMPLETIONS, too_large)
        assert (response.status, response.headers["retry-after"]) == (413, None)
        assert "more than 16777216 bytes" in response.message


def test_a_body_that_never_arrives(llama, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_SECONDS", 0)
    response = finish(send(llama, "/", b"{", {"content-length": "2"}))
    assert (response.status, response.message) == (400, "body: did not arrive within 0 s")
    assert response.headers["connection"] == "close"


@pytest.mark.parametrize("given", ["a" * 255 + " b", "é"], ids=["long", "not_ascii"])
def test_a_request_id_that_could_not_be_sent_back(llama, given):
    response = call(llama, "/v1/models", headers={"x-request-id": given})
    assert (response.status, response.json["error"]["param"]) == (400, "x-request-id")


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/v1/files", 404, "GET /v1/files: Not Found"),
        ("/health/", 404, "GET /health/: Not Found"),
        (CHAT, 405, f"GET {CHAT}: Method Not Allowed"),
        ("/v1/models?limit=1", 400, "limit: is not supported in the URL"),
    ],
)
def test_a_wrong_url(llama, path, status, message):
    response = call(llama, path)
    assert (response.status, response.message) == (status, message)
