"""The tools that coding agents offer on `/v1/responses`: custom, namespaced and hosted."""

import json

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.http.clients import RESPONSES, call, openai_client, serve
from tests.support.models import tool_models
from tests.support.models.tool_models import CLOSE, OPEN, QWEN_TEMPLATE, TEXT, ask, tagged

PATCH = "".join(f'+{n} "é\\\n' for n in range(100, 120))
REPLIES = {
    "call": tagged("files__read", {"path": "a"}),
    "long_call": tagged("patch", {"input": PATCH}),
    "stray_arguments": tagged("patch", {"text": "x"}),
    "text": TEXT,
}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "+"'}
READ = {"type": "function", "name": "read", "description": "Reads one.", "strict": False}
TOOLS = [
    {"type": "web_search", "external_web_access": False},
    {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR},
    {"type": "namespace", "name": "files", "description": "Files.", "tools": [READ]},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = tool_models.save(tmp_path_factory.mktemp("agent"), QWEN_TEMPLATE, REPLIES, [OPEN, CLOSE])
    with serve(model, "--speculation", "off") as server:
        yield server


def respond(server, items, **more):
    return call(server, RESPONSES, {"input": items, "tools": TOOLS, "client_metadata": {"a": "b"}} | more)


def test_the_model_sees_functions_and_the_reply_names_what_is_left_out(server, requests):
    reply = respond(server, ask("text")).json
    assert [(tool.name, tool.description) for tool in requests[0].input.tools] == [
        ("patch", 'Edits.\n\nThe input must match this lark grammar:\nstart: "+"'),
        ("files__read", "Files.\n\nReads one."),
    ]
    notes = reply["tokenwire"]
    assert (notes["omitted_tools"], notes["unenforced_formats"]) == (["web_search"], ["patch"])
    assert reply["tools"] == [TOOLS[1], TOOLS[2]]


@pytest.mark.parametrize(
    ("script", "made", "result_type"),
    [
        (
            "call",
            {"name": "read", "namespace": "files", "arguments": '{"path": "a"}'},
            "function_call_output",
        ),
        ("long_call", {"name": "patch", "input": PATCH}, "custom_tool_call_output"),
    ],
)
def test_a_call_comes_in_the_callers_terms_and_goes_back_in_the_models(
    server, requests, script, made, result_type
):
    (item,) = respond(server, ask(script)).json["output"]
    assert (f"{item['type']}_output", {key: item[key] for key in made}) == (result_type, made)
    result = {"type": result_type, "call_id": item["call_id"], "output": "done 1"}
    assert respond(server, [*ask(script), item, result]).json["output"][0]["content"][0]["text"] == TEXT
    (again,) = requests[1].input.messages[1].tool_calls
    assert tagged(again.name, json.loads(again.arguments_json)) == REPLIES[script]


def test_a_custom_tool_gets_wrong_arguments_as_they_are(server):
    assert respond(server, ask("stray_arguments")).json["output"][0]["input"] == '{"text": "x"}'


def test_a_long_input_streams_as_plain_text(server):
    tokens = respond(server, ask("long_call")).json["usage"]["output_tokens"]
    parts, reader = [], pydantic.TypeAdapter(ResponseStreamEvent)
    with openai_client(server) as client, server.steps(hold_at=tokens - 6) as steps:
        for event in client.responses.create(model="", input=ask("long_call"), tools=TOOLS[1:2], stream=True):
            if reader.validate_python(event.to_dict()).type == "response.custom_tool_call_input.delta":
                parts.append(event.delta)
                steps.released.set()
    assert (len(parts) > 1, "".join(parts)) == (True, PATCH)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"tool_choice": {"type": "web_search"}}, "tool_choice: cannot require 'web_search'"),
        ({"tools": TOOLS[:1], "tool_choice": "required"}, "tool_choice: requires web_search"),
        ({"tools": [{"type": "fuction", "name": "f"}]}, "tools[0]: its type must be one of function, custom"),
        ({"tools": [*TOOLS[:2], TOOLS[2] | {"name": "a b"}]}, "tools[2].tools[0].name: must be 1 to 128"),
    ],
)
def test_what_cannot_be_offered_is_refused_by_name(server, body, message):
    response = respond(server, "Hi", **body)
    assert (response.status, response.message[: len(message)]) == (400, message)
