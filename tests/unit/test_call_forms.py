"""Calls in each kind of form: what a grammar lets a model write is read back, and fits its schema."""

import json
from copy import copy
from dataclasses import replace
from functools import cache
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trl.chat_template_utils import add_response_schema

from tests.support.templates import Player, source_of, tokenizer_with
from tests.support.tool_loop import QUESTION, Loop, calling, calls_of
from tokenwire_server.api.conversation import Chat, Message, Tool, ToolCall, ToolMode
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Output

# One of each way to write arguments, and to tell a call from text.
FORMS = [
    "qwen3",
    "qwen3_6",
    "qwen3_coder_v2",
    "llama3_1",
    "gemma4_v10",
    "gptoss",
    "glm4_7",
    "mistral_medium_3_5",
    "lfm2_2_5",
    "lfm2_2_5_v4",
    "olmo3_instruct",
    "deepseekv4_1_flash",
    "muse_glimmer",
]
SHORT = {"type": "string", "maxLength": 6}
NODE = {
    "type": "object",
    "properties": {
        "id": {"enum": [1, "two", None]},
        "kids": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 1},
    },
    "required": ["id"],
    "additionalProperties": False,
}
PROPERTIES = {
    "free": {"type": "string"},
    "unit": {"enum": ["7", "true", "a b", "it's"]},
    "code": {"type": "string", "pattern": r"^[A-Z]{2}\d$"},
    "day": {"type": "string", "format": "date"},
    "count": {"type": "integer", "minimum": 2, "maximum": 9},
    "note": {"anyOf": [SHORT, {"type": "null"}]},
    "flag": {"type": "boolean"},
    "names": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3},
    "tree": {"$ref": "#/$defs/node"},
    "pair": {"type": "array", "prefixItems": [{"const": 1}, {"const": "x"}], "items": False},
}
SCHEMA = {
    "type": "object",
    "properties": {key: value | {"description": "x"} for key, value in PROPERTIES.items()},
    "required": ["unit", "count"],
    "additionalProperties": False,
    "$defs": {"node": NODE},
}


@cache
def player_of(name):
    return Player(source_of(name))


def offering(schema, **options):
    tools = [Tool("f", "x", json.dumps(schema)), Tool("f_more", "x")]
    return Chat([Message(**QUESTION)], tools, **options)


def babbler(player, seed):
    """A model that picks at random, and likes what ends a value."""
    random, vocabulary = np.random.default_rng(seed), player.vocabulary
    liking = np.zeros(vocabulary.size, np.float32)
    liking[player.ids("\"'<>/,]})\n")] = 3
    liking[list(vocabulary.added_ids)] = 2.5
    pairs, written = player.preparer.prompts.template.call_form.pairs, []
    end = player.ids(pairs.around_text[1]) if pairs and not pairs.quote else []

    def next_logits(last):
        written.append(last)
        logits = liking + random.gumbel(size=vocabulary.size).astype(np.float32)
        # By chance alone it would never finish a long tag.
        logits[[end[count] for count in range(1, len(end)) if written[-count:] == end[:count]]] += 9
        return logits

    return next_logits


@pytest.mark.parametrize("name", FORMS)
def test_whatever_the_grammar_allows_is_a_call_that_fits_its_schema(name):
    player, chat = player_of(name), offering(SCHEMA, tool_choice="f")
    seen = set()
    for seed in range(6):
        reply = player.reply(chat, babbler(player, seed), separate_reasoning=False)
        assert (reply.text, len(reply.tool_calls)) == ("", 1), player.tokenizer.decode(reply.token_ids)
        [(_, arguments)] = calls_of(reply)
        jsonschema.validate(arguments, SCHEMA)
        seen |= arguments.keys()
    assert len(seen) > 2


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
    ],
)
def test_a_malformed_call_stays_text(name, written):
    reply = player_of(name).reply(offering(SCHEMA), f"So. {written}")
    assert (reply.text, reply.tool_calls) == (f"So. {written}", [])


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


@pytest.mark.parametrize("reference", ["#", "#/properties/first"])
def test_a_reference_to_the_tools_own_schema_is_enforced(reference):
    kids = {"type": "array", "items": {"$ref": reference}, "maxItems": 1}
    schema = {"type": "object", "properties": {"first": {"type": "object"}, "kids": kids}}

    def made(value):
        written = (
            f"<tool_call>\n<function=f>\n<parameter=kids>\n{value}\n</parameter>\n</function>\n</tool_call>"
        )
        return calls_of(player_of("qwen3_coder").reply(offering(schema, tool_choice="f"), written))

    assert made("[{}]") == [("f", {"kids": [{}]})]
    assert made("[[]]") != [("f", {"kids": [[]]})]


@pytest.mark.parametrize(
    ("definitions", "cause"),
    [
        (
            {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(1000)},
            "too deeply",
        ),
        ({"0": {"type": "null", "enum": [None, *range(10_000)]}}, "too many values"),
    ],
)
def test_references_cannot_expand_without_bound(definitions, cause):
    schema = {"properties": {f"p{n}": {"$ref": "#/$defs/0"} for n in range(30)}, "$defs": definitions}
    with pytest.raises(InvalidRequestError, match=cause):
        player_of("lfm2_2_5").reply(offering(schema, tool_choice="f"), "")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "string", "format": "ipv6"}}}, "the format 'ipv6' cannot be enforced"),
        ({"properties": {"a": {"not": {"const": "x"}}}}, "not cannot be enforced"),
        ({"minProperties": 1}, "minProperties cannot be enforced"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "so many references"),
        ({"properties": {"a>": {}}}, "the parameter name 'a>'"),
        ({"properties": {"a": {"const": "</parameter>"}}}, "a string that holds </parameter>"),
        ({"properties": {"a": {"type": "string", "pattern": "(?=a)"}}}, "cannot be enforced"),
        ({"properties": {"a": {"type": "string", "max_length": 3}}}, "did you mean 'maxLength'"),
    ],
)
def test_what_a_form_cannot_be_held_to_is_refused_by_name(schema, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        player_of("qwen3_coder").reply(offering(schema, tool_choice="f"), "")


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


@pytest.mark.parametrize(
    ("choice", "written"),
    [("f", '{"a": 1}'), (ToolMode.REQUIRED, '{"name": "f", "arguments": {"a": 1}}')],
)
def test_a_forced_call_on_a_template_without_tools_is_served_by_its_schema(choice, written):
    player, chat = player_of("smollm2"), offering({"properties": {"a": {"const": 1}}}, tool_choice=choice)
    reply = player.reply(chat, f"{written}<|im_end|>")
    assert (reply.text, calls_of(reply), reply.summary.finish_reason.name) == (
        "",
        [("f", {"a": 1})],
        "TOOL_CALL",
    )
    again = [*chat.messages, Message("assistant", "", reply.tool_calls), Message("tool", "Try again.")]
    plain = [*chat.messages, Message("assistant", written), Message("user", "Try again.")]
    assert player.prompt(replace(chat, messages=again)) == player.prompt(Chat(plain))


def test_an_argument_cannot_hold_the_token_that_quotes_it():
    player = player_of("gemma4")

    def quotes(text):
        called = Message("assistant", "", [ToolCall("a", "f", json.dumps({"a": text}))])
        prompt = player.prompt(
            replace(offering({}), messages=[Message(**QUESTION), called, Message("tool", "x")])
        )
        assert text in player.tokenizer.decode(prompt)
        return prompt.count(player.ids('<|"|>')[0])

    assert quotes('x<|"|>,b:<|"|>y') == quotes("plain")
