"""Calls in each kind of form: what a grammar lets a model write is read back, and fits its schema."""

import json
import re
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
from tokenwire_server.decoding.tools.barring import pattern_without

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


ONE_VALUE = {
    "gemma4_v10": "<|tool_call>call:f{v:%s}<tool_call|>",
    "olmo3_instruct": "<function_calls>f(v=%s)</function_calls>",
    "lfm2_2_5": "<|tool_call_start|>[f(v=%s)]<|tool_call_end|>",
    "lfm2_2_5_v4": "<|tool_call_start|>[f(v=%s)]<|tool_call_end|>",
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=v>\n%s\n</parameter>\n</function>\n</tool_call>",
    "glm4_7": "</think><tool_call>f<arg_key>v</arg_key><arg_value>%s</arg_value></tool_call>",
}
STRING, EITHER = {"type": "string"}, {"type": ["string", "number"]}
STRINGS = {"type": "array", "items": STRING}


def value_read(name, schema, written, **options):
    properties = {"v": schema | {"description": "x"}}
    chat = offering({"properties": properties, "required": ["v"]}, **options)
    player = player_of(name)
    frame = ONE_VALUE[name]
    before, after = (player.ids(text) for text in frame.split("%s"))
    wanted = [*before, *(token for letter in written for token in player.ids(letter)), *after]
    [(_, arguments)] = calls_of(player.reply(chat, player.insisting_on(wanted)))
    return arguments["v"]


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


@pytest.mark.parametrize(
    ("name", "schema", "written", "value"),
    [
        ("qwen3_coder", {"oneOf": [{"type": "boolean"}, {"type": "null"}]}, "True", True),
        ("qwen3_coder", {"oneOf": [STRING, {"type": "null"}]}, "a b", "a b"),
        ("qwen3_coder", {"oneOf": [{"const": "a"}, {"const": "b"}]}, "b", "b"),
        ("qwen3_coder", STRING | {"maxLength": 5000}, "<b>", "<b>"),
        ("glm4_7", STRING | {"minLength": 50, "maxLength": 500}, "<b>" * 20, "<b>" * 20),
        ("lfm2_2_5", STRING, "'it's a=b=='", "it's a=b=="),
        ("qwen3_coder", STRINGS, '["<b>", "</param", "<<"]', ["<b>", "</param", "<<"]),
        ("qwen3_coder", {"type": "object"}, '{"a b": [{"<": "é"}, 1]}', {"a b": [{"<": "é"}, 1]}),
        *(
            (name, *row)
            for name in ("lfm2_2_5", "lfm2_2_5_v4", "olmo3_instruct")
            for row in [
                (STRINGS, "['a', \"it's\", 'b\\nc']", ["a", "it's", "b\nc"]),
                ({"type": "object"}, "{'a b': True, \"c\": [null]}", {"a b": True, "c": [None]}),
                ({"type": "object", "properties": {"a": STRING}}, '{"a": "x"}', {"a": "x"}),
            ]
        ),
    ],
)
def test_a_forced_call_may_have_the_models_own_spelling(name, schema, written, value):
    assert value_read(name, schema, written, tool_choice=ToolMode.REQUIRED) == value


def test_a_one_of_whose_branches_overlap_is_refused():
    with pytest.raises(InvalidRequestError, match="oneOf cannot be enforced"):
        value_read("qwen3_coder", {"oneOf": [STRING, {"const": "a"}]}, "a", tool_choice="f")


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("qwen3_coder", "</parameter>"),
        ("qwen3_coder", "<parameter="),
        ("glm4_7", "<arg_value>"),
        ("olmo3_instruct", ")</function_calls>"),
    ],
)
@pytest.mark.parametrize(
    ("schema", "written"),
    [
        (STRINGS, '["a%sb"]'),
        ({"type": "array"}, '[[{"k": "a%sb"}]]'),
        ({"type": "object"}, '{"a%sb": 1}'),
        ({"type": "array", "prefixItems": [{"type": "string", "pattern": "^a"}]}, '["a%sb"]'),
        (
            {
                "oneOf": [
                    {"type": "object", "properties": {"k": {"const": k}, "s": STRING}, "required": ["k"]}
                    for k in "xy"
                ]
            },
            '{"k": "x", "s": "a%sb"}',
        ),
    ],
    ids=["list", "anything", "key", "pattern", "union"],
)
def test_the_grammar_bars_a_forms_tags_at_any_depth(name, tag, schema, written):
    value = value_read(name, schema, written % tag, tool_choice=ToolMode.REQUIRED)
    assert value == json.loads(written % tag[:-1])


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["<", "</", "</p", "<p", "[/", "a", "p", "=", ">", "]", "\n"]), max_size=6))
def test_the_barring_pattern_matches_just_the_texts_without_a_tag(pieces):
    text, tags = "".join(pieces), ["</p>", "<p=", "<pa>", "[/p]"]
    assert bool(re.fullmatch(pattern_without(tags), text)) == all(tag not in text for tag in tags)


def holder(key, **more):
    return {"type": "object", "properties": {key: STRING}, "required": [key], **more}


@pytest.mark.parametrize("name", ["qwen3_coder", "lfm2_2_5_v4"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "object", "allOf": [holder("a"), holder("b")]}, {"a": "x", "b": "y"}),
        (holder("a", anyOf=[{"required": ["a"]}, holder("b")]), {"a": "x"}),
        (holder("a", additionalProperties={"type": "integer"}), {"a": "x", "b": 1}),
        ({"type": "object", "required": ["a"], "minProperties": 1}, {"a": [{}]}),
        ({"type": "object", "patternProperties": {"^a": STRING}}, {"ab": "x"}),
        ({"type": "array", "items": {"type": "string", "format": "date"}}, ["2024-01-02"]),
        ({"type": "array", "items": {"type": "string", "maxLength": 300}}, ['"é\n\\']),
        ({"type": "array", "items": {"allOf": [STRING, {"minLength": 1}]}}, ["x"]),
        ({"type": "array", "items": {"type": "string", "minLength": 50}}, ["x" * 50]),
        ({"type": "array", "items": {"type": "string", "pattern": "^.{80,}$"}}, ["x" * 80]),
        ({"type": "array", "prefixItems": [True]}, ["x", {"a": None}]),
    ],
)
def test_barring_tags_keeps_a_schemas_other_values(name, schema, value):
    written = json.dumps(value, ensure_ascii=False)
    assert value_read(name, schema, written, tool_choice="f") == value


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
        ({"properties": {"a": {"const": ["</parameter>"]}}}, "a string that holds </parameter>"),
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
