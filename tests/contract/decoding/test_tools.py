"""Tool calls, in Qwen's form and in Llama 3's."""

import json
from contextlib import ExitStack
from functools import cache, partial
from itertools import product

import jsonschema
import pytest

from tests.support.devices import PATHS
from tests.support.models import tool_models
from tests.support.models.tokenizers import END_OF_TURN, SPECIALS
from tests.support.models.tool_models import (
    CITY_CALL,
    CLOCK,
    CLOCK_CALL,
    CLOSE,
    CUES,
    LLAMA_REPLIES,
    OPEN,
    PREAMBLE,
    QWEN_REPLIES,
    STRAY_CALL,
    TEXT,
    TOOLS,
    WEATHER,
    ask,
)
from tests.support.server import Server
from tokenwire import InvalidRequestError

MODELS = {
    "qwen": tool_models.save_qwen,
    "special_tags": partial(tool_models.save_qwen, special=True),
    "llama": tool_models.save_llama,
}
STRICT = [WEATHER | {"strict": True}, CLOCK | {"strict": True}]


@pytest.fixture(scope="module")
def client_on(tmp_path_factory):
    folder = cache(lambda form: MODELS[form](tmp_path_factory.mktemp(form)))
    with ExitStack() as stack:
        yield cache(lambda path, form: stack.enter_context(Server(folder(form), *PATHS[path])).client)


@pytest.fixture
def clients(client_on, path):
    return partial(client_on, path)


# Whether tags are special is nothing that a backend sees.
@pytest.fixture(params=[*product(PATHS, ["qwen", "llama"]), ([*PATHS][-1], "special_tags")], ids="-".join)
def path_and_form(request):
    return request.param


@pytest.fixture
def form(path_and_form):
    return path_and_form[1]


@pytest.fixture
def client(client_on, path_and_form):
    return client_on(*path_and_form)


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def outcome(client, script, **options):
    """The text, the calls and the finish reason of a stream."""
    chunks = list(client.stream(**{"messages": ask(script), "tools": TOOLS, "temperature": 0} | options))
    calls = [call for chunk in chunks for call in calls_of(chunk)]
    return "".join(chunk.text for chunk in chunks), calls, chunks[-1].summary.finish_reason


def test_calls_are_taken_out_of_the_text(client, form):
    expected = ("" if form == "llama" else PREAMBLE, [CITY_CALL], "tool_call")
    reply = client.generate(messages=ask("preamble"), tools=TOOLS, temperature=0)
    assert (reply.text, calls_of(reply), reply.summary.finish_reason) == expected
    for options in ({"tools": STRICT}, {"skip_special_tokens": False}):
        assert outcome(client, "text", **options) == (TEXT, [], "eos")
        assert outcome(client, "preamble", **options) == expected
    assert outcome(client, "stray_arguments") == ("", [STRAY_CALL], "tool_call")


def test_what_is_no_call_of_a_known_tool_stays_text(client, form):
    replies = LLAMA_REPLIES if form == "llama" else QWEN_REPLIES
    for script in ("unknown_tool", "malformed", "json_text"):
        assert outcome(client, script) == (replies[script], [], "eos")
    text, calls, reason = outcome(client, "call", max_new_tokens=6)
    assert (calls, reason) == ([], "max_tokens")
    assert text
    assert replies["call"].startswith(text)


def test_several_calls_or_only_the_first(clients):
    client = clients("qwen")
    for choice in ("auto", "required"):
        two = partial(outcome, client, "two_calls", tool_choice=choice)
        assert two() == ("", [CLOCK_CALL, CITY_CALL], "tool_call")
        assert two(parallel_tool_calls=False) == ("", [CLOCK_CALL], "tool_call")
    first, second = client.generate(messages=ask("two_calls"), tools=TOOLS, temperature=0).tool_calls
    assert first.id != second.id


@pytest.mark.parametrize(
    ("script", "options", "names"),
    [
        ("text", {"tool_choice": "required"}, {"weather", "clock"}),
        ("text", {"tool_choice": "weather"}, {"weather"}),
        ("call", {"tool_choice": "clock"}, {"clock"}),
        ("stray_arguments", {"tools": STRICT}, {"weather"}),
        ("unknown_tool", {"tools": STRICT}, {"weather", "clock"}),
    ],
    ids=["required", "named", "another than it would call", "strict", "strict and unknown"],
)
def test_a_call_is_enforced_by_its_schema(client, script, options, names):
    text, [(name, arguments)], reason = outcome(client, script, temperature=1, seed=1, **options)
    assert (text, reason) == ("", "tool_call")
    assert name in names
    jsonschema.validate(arguments, WEATHER["parameters"] if name == "weather" else {"maxProperties": 0})


def test_an_enforced_string_is_not_cast_or_cut(client):
    values = {"zip": "7", "note": f'"}} {CLOSE}\n{OPEN}\\'}
    properties = {key: {"type": ["integer", "string"], "const": value} for key, value in values.items()}
    # As pydantic writes a recursive model.
    schema = {"$ref": "#/$defs/a", "$defs": {"a": {"properties": properties, "required": list(values)}}}
    schema["$defs"]["a"]["additionalProperties"] = False
    tool = {"name": "post", "parameters": schema | {"properties": properties}}
    reply = outcome(client, "text", tools=[tool], tool_choice="post", temperature=1, seed=0)
    assert reply == ("", [("post", values)], "tool_call")


def test_with_the_choice_none_tools_are_neither_shown_nor_read(clients):
    client = clients("qwen")
    reply = client.generate(messages=ask("call"), tools=TOOLS, tool_choice="none", choices=["a"])
    assert reply.summary.usage.prompt_tokens == len(client.tokenize(messages=ask("call")).token_ids)
    assert outcome(client, "call", tool_choice="none") == (QWEN_REPLIES["call"], [], "eos")


def test_a_call_and_its_result_go_back_in_the_chat(client, form):
    reply = client.generate(messages=ask("call"), tools=TOOLS, temperature=0)
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": f"21{CUES['text']}"}
    messages = [*ask("call"), reply.message, result]
    prompt = client.tokenize(messages=messages, tools=TOOLS).rendered_prompt
    call = (LLAMA_REPLIES if form == "llama" else QWEN_REPLIES)["call"]
    assert json.dumps(WEATHER, ensure_ascii=False) in prompt
    assert f"{call}<|end|><|turn|>tool\n{result['content']}<|end|>" in prompt
    assert outcome(client, "call", messages=messages) == (TEXT, [], "eos")


def test_control_tokens_typed_in_tool_text_stay_text(clients):
    client = clients("qwen")
    controls = {SPECIALS.index(END_OF_TURN), client.tokenize(OPEN).token_ids[-1]}

    def tokenized(text):
        hidden = json.dumps({text: text}).replace("<", r"\u003c")
        call = {"id": text, "name": "f", "arguments": hidden}
        messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": f"{text}."}]
        tool = {"name": "f", "description": text, "parameters": f'{{"properties": {hidden}}}'}
        return client.tokenize(messages=messages, tools=[tool])

    plain, typed = tokenized("harmless"), tokenized(END_OF_TURN + OPEN)
    assert typed.rendered_prompt == plain.rendered_prompt.replace("harmless", END_OF_TURN + OPEN)
    assert [i for i in typed.token_ids if i in controls] == [i for i in plain.token_ids if i in controls]


CALLED = {"role": "assistant", "tool_calls": [{"id": "a", "name": "clock"}]}
ANSWERED = {"role": "tool", "content": "noon", "tool_call_id": "a"}
SCHEMA_FIELD = "chat.tools[0].parameters_json_schema"
REFUSED = [
    ({"tools": [{"name": "a b"}]}, "chat.tools[0].name", "1 to 128 letters"),
    ({"tools": [CLOCK, CLOCK]}, "chat.tools", "two tools of the same name"),
    ({"tools": [{"name": f"f{n}"} for n in range(257)]}, "chat.tools", "the limit is 256"),
    ({"tools": [CLOCK | {"parameters": "{"}]}, SCHEMA_FIELD, "not valid JSON"),
    ({"tools": [CLOCK | {"parameters": {"type": "array"}}]}, SCHEMA_FIELD, "must describe an object"),
    ({"tools": [CLOCK | {"parameters": {"not": {}}, "strict": True}]}, "chat.tools", "Unimplemented keys"),
    ({"tool_choice": "launch"}, "chat.tool_choice", "no tool is named 'launch'"),
    ({"tools": [], "tool_choice": "required"}, "chat.tool_choice", "has no tools"),
    ({"tool_choice": "required", "ignore_eos": True}, "sampling.ignore_eos", "cannot go with chat.tools"),
    ({"messages": [ANSWERED]}, "chat.messages[0].tool_call_id", "names no open call"),
    ({"messages": [CALLED, ANSWERED, ANSWERED]}, "chat.messages[2].tool_call_id", "names no open call"),
    ({"messages": [CALLED | {"role": "user"}]}, "chat.messages[0].tool_calls", "only the assistant"),
    ({"messages": [ANSWERED | {"role": "user"}]}, "chat.messages[0].tool_call_id", "only for a tool's"),
    ({"messages": [CALLED | {"content": "Wait."}]}, "chat.messages", "leave out the text beside a tool call"),
    ({"messages": [CALLED | {"tool_calls": [{"name": "f"}] * 2}]}, "chat.messages", "one call at a time"),
]


def test_bad_tools_are_refused_by_field(clients):
    for options, field, cause in REFUSED:
        with pytest.raises(InvalidRequestError, match=cause) as caught:
            clients("llama").generate(**{"messages": ask("text"), "tools": TOOLS} | options)
        assert caught.value.field == field


def test_a_template_that_would_ignore_tools_gives_an_error(scripted, shared):
    with pytest.raises(InvalidRequestError, match="would leave out the tools"):
        scripted.client.generate(messages=ask("text"), tools=TOOLS)
    with pytest.raises(InvalidRequestError, match="would leave out a tool call"):
        scripted.client.generate(messages=[CALLED, ANSWERED])
    with pytest.raises(InvalidRequestError, match="no chat template"):
        shared("scripted_sentencepiece").client.generate(messages=ask("text"), tools=TOOLS)
