"""What a grammar lets a model write, in each form of calls, is a call that fits its schema."""

import json
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tool_loop import QUESTION, calls_of
from tests.unit.decoding.call_forms import (
    FORMS,
    SCHEMA,
    STRING,
    STRINGS,
    offering,
    player_of,
    value_read,
)
from tokenwire_server.api.conversation import Chat, Message, ToolCall, ToolMode
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.decoding.tools.barring import pattern_without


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
