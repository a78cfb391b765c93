"""GET /openapi.json describes the bodies that the server really takes."""

import pytest
from jsonschema import Draft202012Validator

from tests.http.clients import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, call
from tests.http.every_route import OPEN_PATHS, SAMPLES


@pytest.fixture(scope="module")
def document(llama):
    return call(llama, "/openapi.json").json


def allows(document, path, body):
    """A null is an absent field."""
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator(schema | {"components": document["components"]})
    return validator.is_valid({name: value for name, value in body.items() if value is not None})


def test_it_has_every_route(document):
    samples = [sample for sample in SAMPLES if sample.server != "rollouts"]
    described = {f"{verb.upper()} {path}" for path, verbs in document["paths"].items() for verb in verbs}
    assert described >= {s.line.replace(":path", "") for s in samples} | {
        f"GET {path}" for path in OPEN_PATHS
    }
    assert "POST /pause" not in described
    for sample in samples:
        if sample.body is not None:
            assert allows(document, sample.path, sample.body), sample
            assert not allows(document, sample.path, sample.body | {"zeal": 1}), sample


def test_every_field_has_a_type(document):
    untyped = set()
    for schema in document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
        untyped |= {name for name, field in schema["properties"].items() if not field.keys() - {"default"}}
    assert untyped <= {"arguments", "json", "parsed", "parsed_arguments", "value"}  # these take any JSON


PART = {"type": "text", "text": "Hi"}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        (
            CHAT,
            {"messages": [{"role": "user", "content": [PART]}]},
            {"messages": [{"role": "user", "content": [1]}]},
        ),
        (CHAT, {"stop": "a"}, {"stop": 1}),
        (CHAT, {"truncation": "keep_end"}, {"truncation": 3}),
        (CHAT, {"logit_bias": {"7": -1}}, {"logit_bias": [7]}),
        (CHAT, {"tools": [TOOL], "tool_choice": "none"}, {"tool_choice": "any"}),
        (CHAT, {"modalities": ["text"], "store": True}, {"modalities": ["audio"]}),
        (COMPLETIONS, {"prompt": [[5], "a"]}, {"prompt": 5}),
        (RESPONSES, {"input": HELLO}, {"input": [5]}),
        (MESSAGES, {"system": [PART | {"cache_control": {}}]}, {"system": [{"type": "image"}]}),
        (MESSAGES, {"thinking": {"type": "disabled"}}, {"thread": {"type": "create"}}),
        ("/generate", {"inputs": HELLO}, {"inputs": 5}),
    ],
)
def test_it_agrees_with_the_server(llama, document, path, good, bad):
    base = next(sample.body for sample in SAMPLES if sample.path == path)
    assert (call(llama, path, base | good).status, allows(document, path, base | good)) == (200, True)
    assert (call(llama, path, base | bad).status, allows(document, path, base | bad)) == (400, False)
