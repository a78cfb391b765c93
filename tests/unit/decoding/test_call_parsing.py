"""Calls in each form are read back, whole or in chunks, and anything else stays text."""

from copy import copy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trl.chat_template_utils import add_response_schema

from tests.support.templates import Player, source_of, tokenizer_with
from tests.support.tool_loop import QUESTION, Loop, calling, calls_of
from tests.unit.decoding.call_forms import (
    EITHER,
    FORMS,
    PROPERTIES,
    SCHEMA,
    STRING,
    offering,
    player_of,
    value_read,
)
from tokenwire_server.api.conversation import Chat, Message, Tool, ToolMode
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Output

TAGS = [
    "<tool_call>",
    "</tool_call>",
    "</think>",
    "[TOOL_CALLS]",
    "}",
    '"',
    "\\",
    "\n",
    " ",
    "é",
    "7",
    "null",
]
texts = st.lists(st.sampled_from(TAGS), max_size=5).map("".join)


@pytest.mark.parametrize("name", [name for name in FORMS if name != "lfm2_2_5"])
@settings(max_examples=12)
@given(texts, st.lists(st.integers(1, 40), min_size=1, max_size=6), st.booleans(), st.floats(0.5, 1.5))
def test_any_split_into_chunks_is_read_as_the_whole(name, value, sizes, separate, kept):
    player, chat = player_of(name), offering({"properties": {"v": {"type": "string", "description": "x"}}})
    chat = replace(chat, thinking=player.thinking.supported or None)
    loop = Loop(player.tokenizer, **player.thinking.switch.get(True, {}))
    token_ids = player.ids(loop.turn([QUESTION], calling(("f", {"v": value})), "Hm <tool_call>.").text)[:-1]
    text = player.tokenizer.decode(token_ids)
    text = text[: int(kept * len(text))]  # some are cut short

    def read(parts):
        output = Output(separate_reasoning=separate)
        parser = player.preparer.reply_format.plan(chat, player.prompt(chat), output, None, None).parser
        reply = Chunk.join([*map(parser.feed, parts), parser.feed("", "")])
        return reply.reasoning, reply.text, calls_of(reply)

    edges = np.cumsum([0, *sizes * len(text)])
    whole = read([text])
    assert read(text[start:end] for start, end in pairwise(edges) if start < len(text)) == whole
    assert read(text) == whole
    assert kept < 1 or whole[2] == [("f", {"v": value})]


@pytest.mark.parametrize(
    ("name", "written", "arguments"),
    [
        (
            "gemma4",
            '<|tool_call>call:f{free:<|"|>75001<|"|>,count:<|"|>5<|"|>}<tool_call|>',
            {"free": "75001", "count": 5},
        ),
        ("gemma4", "<|tool_call>call:f{free:75001, note:None}<tool_call|>", {"free": "75001", "note": None}),
        (
            "lfm2_2_5",
            "<|tool_call_start|>[f(free='it's C:\\new', note=\"a\\nb\")]<|tool_call_end|>",
            {"free": "it's C:\\new", "note": "a\nb"},
        ),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=free>\n  null\n\n</parameter></function></tool_call>",
            {"free": "  null\n"},
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=unit>\n7\n</parameter>\n"
            "<parameter=flag>\nTrue\n</parameter>\n</function>\n</tool_call>",
            {"unit": "7", "flag": True},
        ),
        (
            "gptoss",
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"count":2}',
            {"count": 2},
        ),
        ("gptoss", '<|channel|>analysis to=functions.f code<|message|>{"count":2}', {"count": 2}),
        ("gptoss", ' to=functions.f<|channel|>analysis code<|message|>{"count":2}', {"count": 2}),
        *(
            (
                "qwen3_coder",
                f"<function=f>\n<parameter=count>\n2\n</parameter>\n</function>{end}",
                {"count": 2},
            )
            for end in ("", "\n</tool_call>")
        ),
        ("qwen3_coder", "<function=f>\n</function>\n", {}),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', {}),
        ("llama3_1", '<|python_tag|> {"name": "f", "parameters": {}}', {}),
    ],
)
def test_models_own_habits_are_read(name, written, arguments):
    reply = player_of(name).reply(offering(SCHEMA), written)
    assert (reply.text, calls_of(reply)) == ("", [("f", arguments)])


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("glm4moe", "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value> or 2\n</tool_call>"),
        ("glm4moe", "<tool_call>launch\n</tool_call>"),
        ("olmo3_instruct", "<function_calls>f(a=1, a=2)</function_calls>"),
        ("olmo3_instruct", "<function_calls>f(a=two)</function_calls>"),
        ("olmo3_instruct", "<function_calls>f(a=1e999)</function_calls>"),
        ("gemma4", '<|tool_call>call:f{a:<|"|>x<|"|> b:<|"|>y<|"|>}<tool_call|>'),
        ("mistral_medium_3_5", '[TOOL_CALLS]f[ARGS]{"a": 1'),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": 1, "a": 2}}</tool_call>'),
        ("qwen3_coder", "<function=launch>\n</function>\n</tool_call> Done."),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=free>\nx\n"
            "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
def test_a_malformed_call_stays_text(name, written):
    reply = player_of(name).reply(offering(SCHEMA), f"So. {written}")
    assert (reply.text, reply.tool_calls) == (f"So. {written}", [])


def test_a_call_without_its_outer_tags_is_read_among_text_and_held_to_a_strict_schema():
    player, call = player_of("qwen3_coder"), "<function=f>\n<parameter=a>\n%s\n</parameter>\n</function>"
    chat = offering({"properties": {"a": {"const": 1}}})
    reply = player.reply(chat, f"I use <function=f> now.\n{call % 1}\n{call % 2}\nDone.")
    assert (reply.text, calls_of(reply)) == (
        "I use <function=f> now.\nDone.",
        [("f", {"a": n}) for n in (1, 2)],
    )
    strict = replace(chat, tools=[replace(tool, strict=True) for tool in chat.tools])
    assert calls_of(player.reply(strict, f"So. {call % 1}")) == [("f", {"a": 1})]
    assert ("f", {"a": 2}) not in calls_of(player.reply(strict, f"So. {call % 2}"))


@pytest.mark.parametrize("tool", ["to_json", "run_code"])
def test_a_name_may_end_like_gpt_osss_content_types(tool):
    chat = Chat([Message(**QUESTION)], [Tool(tool, "x")])
    reply = player_of("gptoss").reply(chat, f"<|channel|>commentary to=functions.{tool}<|message|>{{}}")
    assert calls_of(reply) == [(tool, {})]


@pytest.mark.parametrize("name", ["gemma4_v10", "olmo3_instruct", "qwen3_coder"])
@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        *((STRING, text, text) for text in ("1.10", "1e5", "007", "1.2.3", "-0", "true")),
        (EITHER, "1.10", "1.10"),
        (EITHER, "1e5", "1e5"),
        (EITHER, "1.5", 1.5),
        (EITHER, "7", 7),
        ({"anyOf": [{"type": "number"}, {"type": "string", "enum": ["auto"]}]}, "1.10", 1.1),
        ({"type": "number"}, "1.10", 1.1),
    ],
)
def test_a_number_keeps_its_spelling_where_a_string_may_stand(name, schema, written, value):
    assert value_read(name, schema, written) == value


@pytest.mark.parametrize("name", [*FORMS, "inkling"])
@pytest.mark.parametrize("token", [" " * 16, "\n", "word "])
def test_text_is_not_held_back_for_long(name, token):
    """What the parser holds back, it searches again with each token."""
    player, chat = player_of(name), offering({}).checked(2**10)
    parser = player.preparer.reply_format.plan(chat, [], Output(separate_reasoning=True), None, None).parser
    sent = "".join(parser.feed(token).text for _ in range(300))
    assert len(token) * 300 - len(sent) < 100


def test_a_malformed_call_of_llamas_is_text_without_its_special_token():
    written = '{"name": "launch", "parameters": {}}'
    assert player_of("llama3_1").reply(offering(SCHEMA), f"<|python_tag|>{written}").text == written


@pytest.mark.parametrize(
    ("name", "frame", "value"),
    [
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"v": "%s"}}</tool_call>', "</tool_call>" * 10_000),
        (
            "glm4_7",
            "<tool_call>f<arg_key>v</arg_key><arg_value>%s</arg_value></tool_call>",
            "[" + "a " * 200_000,
        ),
    ],
    ids=["tags", "words"],
)
def test_a_long_value_is_read_in_one_pass(name, frame, value):
    """Quadratic work would not end within the suite's timeout."""
    player, chat = player_of(name), offering({}, thinking=False).checked(2**10)
    parser = player.preparer.reply_format.plan(chat, player.prompt(chat), Output(), None, None).parser
    assert calls_of(parser.feed(frame % value, "")) == [("f", {"v": value})]


@pytest.mark.parametrize(
    ("edits", "written"),
    [
        ({"tool_call>": "run>"}, '<run>\n{"name": "f", "arguments": {"count": 2, "unit": "7"}}\n</run>'),
        (
            {"<tool_call>": "```call", "</tool_call>": "```"},
            '```call\n{"name": "f", "arguments": {"count": 2, "unit": "7"}}\n```',
        ),
    ],
)
def test_an_edited_template_has_its_own_form(edits, written):
    source = source_of("qwen2_5")
    for old, new in edits.items():
        source = source.replace(old, new)
    player, schema = Player(source), {"properties": {key: PROPERTIES[key] for key in ("count", "unit")}}
    for choice in (ToolMode.AUTO, ToolMode.REQUIRED):
        reply = player.reply(offering(schema, tool_choice=choice), written)
        assert (reply.text, calls_of(reply)) == ("", [("f", {"count": 2, "unit": "7"})])


def test_a_saved_response_template_that_needs_the_end_token_changes_nothing():
    field = {
        "open_pattern": r'\{"name": "(?P<name>\w+)", "parameters": ',
        "close": "}<|eot_id|>",
        "content": "json",
        "repeats": True,
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    player = Player(source_of("llama3_1"), {"fields": {"tool_calls": field}})
    reply = player.reply(
        offering(SCHEMA, tool_choice="f_more"), '{"name": "f_more", "parameters": {}}<|eot_id|>'
    )
    assert calls_of(reply) == [("f_more", {})]


def test_the_response_template_that_trl_saves_for_gemma_leaves_the_form_in_force():
    source = source_of("gemma4")
    saved = add_response_schema(copy(tokenizer_with(source))).response_template
    chat = offering({"properties": {"v": {"type": "string", "description": "x"}}}, tool_choice="f")
    reply = Player(source, saved).reply(chat, '<|tool_call>call:f{v:<|"|>75001<|"|>}<tool_call|>')
    assert calls_of(reply) == [("f", {"v": "75001"})]
