"""Calls in a form that only a tokenizer's response_template knows."""

import pytest

from tests.support.devices import PATHS
from tests.support.models import tool_models
from tests.support.models.tool_models import QWEN_TEMPLATE, TOOLS, ask
from tests.support.server import Server
from tokenwire import InvalidRequestError

OWN_TEMPLATE = QWEN_TEMPLATE.replace("tool_call>", "run>")
# It shows the tools, and has no place for a call.
SILENT_TEMPLATE = QWEN_TEMPLATE.replace("m.tool_calls or []", "[]")
OWN_REPLIES = {
    "call": '<run>weather{"city": "Zürich"}</run>',
    "preamble": 'Wait.<run>weather{"city": "Zürich"}</run>',
}
OWN_CALLS = {
    "open_pattern": r"<run>(?P<name>\w+)(?=\{)",
    "close": "</run>",
    "repeats": True,
    "content": "json",
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}


def serve(folder, response_template, template=OWN_TEMPLATE):
    tool_models.save(folder, template, OWN_REPLIES, ["<run>", "</run>"], True, response_template)
    return Server(folder, *PATHS["torch"])


def test_a_response_template_reads_calls_that_cannot_be_enforced(tmp_path):
    with serve(tmp_path, {"start_anchor": "assistant\n", "fields": {"tool_calls": OWN_CALLS}}) as server:
        reply = server.client.generate(messages=ask("preamble"), tools=TOOLS, temperature=0)
        with pytest.raises(InvalidRequestError, match="can be enforced only in"):
            server.client.generate(messages=ask("call"), tools=TOOLS, tool_choice="required")
    assert reply.text == "Wait."
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [tool_models.CITY_CALL]


@pytest.mark.parametrize(
    ("response_template", "cause"),
    [
        (None, "writes no call that the server can read"),
        ({"fields": {"tool_calls": OWN_CALLS | {"content": "runes"}}}, "response_template .*runes"),
    ],
)
def test_calls_that_cannot_be_read_are_not_invited(tmp_path, response_template, cause):
    with (
        serve(tmp_path, response_template, SILENT_TEMPLATE) as server,
        pytest.raises(InvalidRequestError, match=cause),
    ):
        server.client.generate(messages=ask("call"), tools=TOOLS)
