"""A long call's deltas come as it is written, and join to the arguments of the unstreamed call."""

import json
import random
from itertools import groupby

import pytest
from pydantic_core import from_json

from tests.support.tool_loop import QUESTION, Loop, calling, calls_of
from tests.unit.decoding.call_forms import player_of
from tests.unit.decoding.test_damaged_calls import FORMS, damaged
from tokenwire_server.api.conversation import Chat, Message, Tool, ToolMode
from tokenwire_server.api.reply import CallState, Chunk
from tokenwire_server.api.request import Output
from tokenwire_server.decoding.tools.streaming import LONG_CALL

WORDS = ["word ", "\n", "  ", '"', "\\", "\t", "é", "🦙", "<b>", "</", "}", "]", ", ", "7", "null", "/", "'"]
STARTS = ["", "\n", "12", "1e5 ", "None", "[1, ", '{"a": ', " true"]
PROPERTIES = {
    "text": {"type": "string"},
    "optional": {"type": ["string", "null"]},
    "untyped": {},
    "count": {"type": "number"},
    "items": {"type": "array"},
}
SCHEMA = {"properties": {key: value | {"description": "x"} for key, value in PROPERTIES.items()}}
CHAT = Chat([Message(**QUESTION)], [Tool(name, "x", json.dumps(SCHEMA)) for name in ("f", "f2")])
PROSE = "line of text\n" * 40


def written(name, calls):
    player = player_of(name)
    loop = Loop(player.tokenizer, **player.thinking.switch.get(True, {}))
    turn = loop.turn([QUESTION], calling(*calls), "Hm.")
    return turn.prompt, player.tokenizer.decode(player.ids(turn.text)[:-1])


def chunks_of(name, prompt, text, size, streamed=True, chat=CHAT):
    """`size` gives each part's length."""
    reply_format = player_of(name).preparer.reply_format
    parser = reply_format.plan(chat, prompt, Output(separate_reasoning=True), None, None, streamed).parser
    chunks, at = [], 0
    while at < len(text):
        chunks.append(parser.feed(text[at : (at := at + size())]))
    return [*chunks, parser.feed("", "")]


def check_stream(name, prompt, text, size, chat=CHAT):
    """Checks a stream against the unstreamed reply, and returns the last state of each of its calls."""
    chunks = chunks_of(name, prompt, text, size, chat=chat)
    reply, whole = Chunk.join(chunks), Chunk.join(chunks_of(name, prompt, text, text.__len__, False, chat))
    assert (reply.reasoning, reply.text) == (whole.reasoning, whole.text), text
    assert [(c.name, c.arguments_json) for c in reply.tool_calls] == [
        (c.name, c.arguments_json) for c in whole.tool_calls
    ]
    complete, states = [], []
    for call_id, group in groupby((d for chunk in chunks for d in chunk.call_deltas), lambda d: d.id):
        first, *later = deltas = list(group)
        arguments = "".join(delta.arguments_json for delta in deltas)
        assert first.name
        assert not any(delta.name for delta in later)
        assert all(delta.state is CallState.OPEN for delta in deltas[:-1])
        assert isinstance(from_json(arguments, allow_partial=True), dict)  # as SDKs read it meanwhile
        states.append(deltas[-1].state)
        if states[-1] is CallState.COMPLETE:
            complete.append((call_id, first.name, arguments))
        else:
            assert states[-1] is CallState.ABANDONED
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)
    assert complete == [(call.id, call.name, call.arguments_json) for call in reply.tool_calls]
    return states


def some_arguments(rng):
    def text():
        return rng.choice(STARTS) + "".join(rng.choices(WORDS, k=rng.choice([0, 3, 90])))

    values = {
        "text": text(),
        "optional": rng.choice([None, text()]),
        "untyped": rng.choice([text(), list(range(60)), 1.5]),
        "count": rng.choice([-1e-7, 10**70, 3]),
        "items": [{"old": text(), "new": [True, {}, []]} for _ in range(rng.randint(0, 2))],
    }
    return {key: values[key] for key in rng.sample(list(values), rng.randint(1, 5))}


@pytest.mark.parametrize("name", FORMS.split())
def test_the_deltas_join_to_the_unstreamed_call_whatever_befalls_it(name):
    rng, form = random.Random(name), player_of(name).preparer.prompts.template.call_form
    states = set()
    for _ in range(8):
        count = 1 if form.separator is None else rng.randint(1, 2)
        prompt, text = written(name, [(rng.choice(["f", "f2"]), some_arguments(rng)) for _ in range(count)])
        ends = check_stream(name, prompt, text, lambda: rng.randint(1, 9))
        is_read = len(calls_of(Chunk.join(chunks_of(name, prompt, text, text.__len__, False)))) == count
        assert not is_read or ends == [CallState.COMPLETE] * count, text
        for broken in (text[: rng.randrange(1, len(text))], rng.choice([*damaged(text, rng, True)]) or "x"):
            ends += check_stream(name, prompt, broken, lambda: rng.randint(1, 30))
        states.update(ends)
    assert CallState.COMPLETE in states


@pytest.mark.parametrize("name", FORMS.split())
def test_long_strings_are_sent_as_they_are_written(name):
    arguments = {"count": 1, "items": ["a"], "optional": PROSE, "text": PROSE}
    prompt, text = written(name, [("f", arguments)])
    chunks = chunks_of(name, prompt, text, lambda: 4)
    first, *later = (delta.arguments_json for chunk in chunks for delta in chunk.call_deltas)
    assert json.loads(first + "".join(later)) == arguments
    assert LONG_CALL <= len(first) < LONG_CALL + 40
    assert max(map(len, later)) < 40
    assert check_stream(name, prompt, text[:-300], lambda: 4) == [CallState.ABANDONED]


@pytest.mark.parametrize(
    "arguments",
    [
        '{"text":"%s\\ud83e\\udd99\\u00e9\\/","count":1.50,"items":[1E2,-0]}',
        '{\n  "text" : "%s" ,\n  "items" : [ ]\n}',
    ],
)
def test_json_is_sent_in_the_spelling_of_the_whole_call(arguments):
    text = f'<tool_call>\n{{"name":"f","arguments":{arguments % ("x" * 200)}}}\n</tool_call>'
    assert check_stream("qwen3", [], text, lambda: 1) == [CallState.COMPLETE]


@pytest.mark.parametrize(
    "fault", ["\n", "\\ud83e", "\\q", '", "text": "', '", "count": NaN, "more": "', '" "']
)
def test_a_long_call_that_turns_out_malformed_is_abandoned(fault):
    long = "x" * 200
    text = f'<tool_call>\n{{"name": "f", "arguments": {{"text": "{long}{fault}{long}"}}}}\n</tool_call>'
    assert check_stream("qwen3", [], text, lambda: 3) == [CallState.ABANDONED]


def test_a_short_call_an_unknown_tool_and_a_thought_are_never_begun():
    call = '<tool_call>\n{"name": "%s", "arguments": {"text": "%s"}}\n</tool_call>'
    for text in (
        (call % ("f", "x" * 100))[:-20],
        call % ("g", "x" * 200),
        "<think>" + call % ("f", "x" * 200),
    ):
        assert check_stream("qwen3", [], text, lambda: 3) == []


def test_a_forced_call_of_a_model_that_knows_no_calls_streams():
    arguments = json.dumps({"text": PROSE})
    for choice, text in (("f", arguments), (ToolMode.REQUIRED, f'{{"name": "f", "arguments": {arguments}}}')):
        chat = Chat(CHAT.messages, CHAT.tools, choice)
        assert check_stream("smollm2", [], text, lambda: 4, chat) == [CallState.COMPLETE]
        assert check_stream("smollm2", [], text[:-9], lambda: 4, chat) == [CallState.ABANDONED]
