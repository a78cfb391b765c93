"""Calls in a form that only a tokenizer's response_template knows, and calls however tokens divide them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import tool_models
from tests.support.devices import PATHS
from tests.support.jobs import vocabulary_of
from tests.support.server import Server
from tests.support.tokenizers import byte_level
from tests.support.tool_models import CLOSE, OPEN, QWEN_TEMPLATE, TOOLS, ask, tagged
from tokenwire import InvalidRequestError
from tokenwire_server.api.conversation import Chat, Tool
from tokenwire_server.api.limits import write_json
from tokenwire_server.decoding.tools.calling import ToolCalling
from tokenwire_server.prompts.chat import ChatTemplate

OWN_TEMPLATE = QWEN_TEMPLATE.replace("tool_call>", "run>")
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


def serve(folder, response_template):
    tool_models.save(folder, OWN_TEMPLATE, OWN_REPLIES, ["<run>", "</run>"], True, response_template)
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
        (None, "neither Llama 3's form nor Qwen's"),
        ({"fields": {"tool_calls": OWN_CALLS | {"content": "runes"}}}, "response_template .*runes"),
    ],
)
def test_calls_that_cannot_be_read_are_not_invited(tmp_path, response_template, cause):
    with serve(tmp_path, response_template) as server, pytest.raises(InvalidRequestError, match=cause):
        server.client.generate(messages=ask("call"), tools=TOOLS)


@pytest.fixture(scope="module")
def qwen():
    tokenizer = byte_level()
    template = ChatTemplate(tokenizer, QWEN_TEMPLATE, {}, None)
    return ToolCalling(tokenizer, template, None, vocabulary_of(tokenizer))


TRICKY = st.lists(st.sampled_from([OPEN, CLOSE, "}", '"', "\\", "\n", " ", "é"]), max_size=6).map("".join)


@given(values=st.lists(TRICKY, max_size=3), broken=st.booleans(), size=st.integers(1, 30))
def test_no_call_and_no_text_is_lost(qwen, values, broken, size):
    text = 'A "quote' + (f"\n{OPEN}\n{{oops}}\n{CLOSE}" if broken else "") + " <tool"
    written = text + "".join("\n" + tagged("f", {"v": value}) for value in values) + "\nBye"
    reader = qwen.reader(Chat([], [Tool("f", "", "{}")]))
    starts = range(0, len(written), size)
    taken = [reader.feed(written[start : start + size], last=start == starts[-1]) for start in starts]
    assert "".join(part for part, _ in taken) == text + "\nBye"
    assert [call.arguments_json for _, calls in taken for call in calls] == [
        write_json({"v": value}) for value in values
    ]
