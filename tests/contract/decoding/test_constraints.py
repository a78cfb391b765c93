"""Replies that are held to a schema, a regular expression, choices or a grammar."""

import json
import re
import threading
from functools import partial

import jsonschema
import pydantic
import pytest

from tests.support.devices import PATHS, REAL_GPU
from tests.support.models.scripted import prompt_for
from tests.support.models.tokenizers import SPECIALS, TURN
from tests.support.server import PATIENCE, Server, at_once
from tokenwire import InvalidRequestError
from tokenwire_server.decoding.constraints import guide
from tokenwire_server.decoding.constraints.depth import MAX_DEPTH

SCHEMA = {
    "type": "object",
    "properties": {"sky": {"$ref": "#/$defs/sky"}, "度": {"type": "integer", "minimum": -9, "maximum": 40}},
    "required": ["sky", "度"],
    "additionalProperties": False,
    "$defs": {"sky": {"enum": ["🌧", "ясно"]}},
}
CHOICES = ["yes", "yes, sir", 'a "b"\\\n\x7f', "<|end|>", "🦙"]
SUMS = 'start: term "+" term\nterm: /[0-9]/ | "(" /[a-z]/ ")"'
KINDS = {
    "json_schema": (SCHEMA, lambda text: jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))),
    "regex": (r"\d{2}/[é-ü]+\.", re.compile(r"[0-9]{2}/[é-ü]+\.").fullmatch),
    "choices": (CHOICES, CHOICES.__contains__),
    "lark_grammar": (SUMS, re.compile(r"([0-9]|\([a-z]\))\+([0-9]|\([a-z]\))").fullmatch),
}


def token_of(server, letter):
    return server.client.tokenize(letter).token_ids[-1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_random_model_keeps_to_each_kind(tiny, kind):
    constraint, holds = KINDS[kind]
    options = {kind: constraint, "temperature": 5, "top_k": 0, "max_new_tokens": 250}
    replies = at_once(*(partial(tiny.client.generate, "Hi", seed=seed, **options) for seed in range(4)))
    for reply in replies:
        assert reply.summary.finish_reason == "eos"
        assert holds(reply.text)
    assert len({reply.text for reply in replies}) > 1
    assert "".join(chunk.text for chunk in tiny.client.stream("Hi", seed=0, **options)) == replies[0].text


def test_a_pydantic_model_reads_its_reply(tiny):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        ok: bool
        stars: int = pydantic.Field(ge=1, le=5)

    reply = tiny.client.generate("Hi", json_schema=Verdict, temperature=0.7, seed=0, max_new_tokens=250)
    assert Verdict.model_validate_json(reply.text).stars in range(1, 6)


def test_a_reply_that_fits_anyway_is_unchanged(scripted):
    for script, constraint in [("json", {"json_schema": {}}), ("unicode", {"regex": ".+"})]:
        ask = partial(scripted.client.generate, prompt_for(script), top_logprobs=2, seed=0)
        free, held = ask(), ask(**constraint)
        assert (held.text, held.token_ids, held.logprobs) == (free.text, free.token_ids, free.logprobs)


def test_a_neighbour_is_not_held(tiny):
    ask = partial(tiny.client.generate, "Hi", temperature=0, max_new_tokens=8)
    calls = [ask, partial(ask, regex="[a-f]{9}"), partial(ask, regex="[0-9]{9}")]
    replies, _ = tiny.together(calls)
    assert [reply.text for reply in replies] == [call().text for call in calls]
    assert {reply.summary.finish_reason for reply in replies} == {"max_tokens"}


def test_any_end_token_or_special_stop_ends_it_but_only_where_it_is_whole(scripted):
    ask = partial(scripted.client.generate, temperature=0)
    assert ask(prompt_for("config_end"), regex="by config.*").text == "by config"
    assert ask(prompt_for("config_end"), regex="by config!").text == "by config!"
    for stop in ({"stop": TURN}, {"stop_token_ids": [SPECIALS.index(TURN)]}):
        reply = ask(prompt_for("special"), regex="one.*", **stop)
        assert (reply.text, reply.summary.matched_stop) == ("one", TURN)
        assert ask(prompt_for("special"), regex="one!", **stop).text == "one!"


def test_whitespace_is_bounded(scripted):
    padding = {token_of(scripted, "\n"): 100, token_of(scripted, " "): 99}
    schema = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1}
    reply = scripted.client.generate("go", json_schema=schema, logit_bias=padding, temperature=0)
    assert reply.text == "[\n{0}1\n{0}]".format(" " * 20)


def test_nesting_is_bounded_unless_the_schema_needs_it(tiny):
    biases = {token_of(tiny, letter): bias for letter, bias in {"[": 100, "]": 70, " ": 40}.items()}
    ask = partial(tiny.client.generate, "Hi", logit_bias=biases, temperature=0)
    assert (
        ask(json_schema={"type": "array", "items": {"$ref": "#"}}).text == "[" * MAX_DEPTH + "]" * MAX_DEPTH
    )
    deeper = json.loads("[" * (MAX_DEPTH + 2) + "]" * (MAX_DEPTH + 2))
    assert json.loads(ask(json_schema={"const": deeper}).text) == deeper


def test_compiling_stalls_no_other_request(scripted, monkeypatch):
    began, released = threading.Semaphore(0), threading.Event()

    def slow_trial(grammar, is_over):
        if "slow" in grammar:
            began.release()
            released.wait(PATIENCE)

    monkeypatch.setattr(guide, "problem_with", slow_trial)
    ask = partial(scripted.client.generate, prompt_for("thai"), timeout=PATIENCE / 2)
    slow = []
    try:
        for others in ({"regex": ".+"}, {"regex": ".+"}, {"regex": ".+"}, {}):
            slow.append(scripted.client.stream("go", regex="slow"))
            assert began.acquire(timeout=PATIENCE)
            assert ask(**others).text == "สวัสดีครับ"
    finally:
        released.set()
    assert ["".join(chunk.text for chunk in stream) for stream in slow] == ["slow"] * 4


def chain(links):
    definitions = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {}}}


REFUSED = [
    ("json_schema", "", "is empty"),
    ("json_schema", '{"type": ', "is not valid JSON: .* column 10"),
    ("json_schema", "[]", "must be a JSON Schema"),
    ("json_schema", {"type": "text"}, "Invalid type: text"),
    ("json_schema", {"$ref": "#/$defs/gone"}, "gone' does not exist"),
    ("json_schema", {"type": "integer", "minimum": 5, "maximum": 1}, "minimum .5. is greater"),
    ("json_schema", {"type": "array", "uniqueItems": True}, "Unimplemented keys: .*uniqueItems"),
    ("json_schema", {"type": "string", "format": "isbn"}, "Unknown format: isbn"),
    ("json_schema", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, '"coerce_one_of": true'),
    ("json_schema", {"x-guidance": {"lenient": True}}, "not 'lenient'"),
    ("json_schema", {"properties": {"Type": {"max_length": 3}}}, "did you mean 'maxLength'"),
    ("json_schema", {"maximum": "12"}, "for 'maximum', got"),
    ("json_schema", {"items": {"enum": [2**53 + 1]}}, "enum holds an integer beyond"),
    ("json_schema", {"description": "x" * 2**18}, "bytes, and the limit is 262144"),
    ("json_schema", '{"items":' * 101 + "{}" + "}" * 101, "more than 100 levels"),
    ("json_schema", chain(4000), "chain too deeply"),
    ("regex", "(a", "unclosed group"),
    ("regex", "a\\", "lone backslash"),
    ("regex", "(?=a)a", "look-around"),
    ("regex", r"[^\s\S]", "none of the tokens"),
    ("regex", "(" + "x" * 2**17, "cannot be enforced"),  # an error that quotes it all would not arrive
    ("regex", "(?i)" + r"[\pL\S]" * 30_000, "more than 3 s to compile"),
    ("choices", [], "is empty"),
    ("choices", ["a"] * 4097, "4097 values, and the limit is 4096"),
    ("lark_grammar", "start: gone", 'unknown name: "gone"'),
    ("lark_grammar", "start: a\na[temperature=2]: /a/", "temperature= is not supported"),
    ("lark_grammar", "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(9000)), "too deeply"),
]


def test_bad_constraints_are_refused_with_the_cause_while_a_stream_goes_on(scripted):
    with scripted.steps(hold_at=3) as steps:
        stream = scripted.client.stream(prompt_for("thai"), regex=".+")
        steps.wait_until_held()
        for kind, constraint, cause in REFUSED:
            with pytest.raises(InvalidRequestError, match=cause) as caught:
                scripted.client.generate("go", **{kind: constraint})
            assert caught.value.field == kind
        for name, value in {"ignore_eos": True, "min_new_tokens": 2}.items():
            with pytest.raises(InvalidRequestError, match=f"{name}: cannot go with regex"):
                scripted.client.generate("go", regex="a", **{name: value})
    assert "".join(chunk.text for chunk in stream) == "สวัสดีครับ"
    assert scripted.client.generate("go", regex="after").text == "after"


def test_a_grammar_that_fails_in_mid_reply_fails_alone(scripted):
    def refused():
        with pytest.raises(InvalidRequestError, match="cannot be enforced") as caught:
            scripted.client.generate("go", lark_grammar='start: "a" loop\nloop: loop "b"')
        return caught.value.field

    replies, _ = scripted.together([refused, partial(scripted.client.generate, prompt_for("thai"))])
    assert (replies[0], replies[1].text) == ("lark_grammar", "สวัสดีครับ")
    scripted.settle()


def test_sentencepiece_spaces_and_byte_fallback_count_as_they_are_sent(shared):
    ask = partial(shared("scripted_sentencepiece").client.generate, "Hello", temperature=0)
    assert ask(regex=" big world").token_ids == ask().token_ids
    for text in ("big", " 🦙 é"):
        assert ask(choices=[text]).text == text


def test_a_draft_is_taken_only_as_far_as_the_grammar_allows(scripted, path):
    with scripted.steps() as steps:
        reply = scripted.client.generate(prompt_for("endless"), regex="(ticktock){20}!", temperature=0)
    assert (reply.text, reply.summary.finish_reason) == ("ticktock" * 20 + "!", "eos")
    # On a card, drafts pay only if the host is quick beside this tiny model.
    assert REAL_GPU or (steps.count < len(reply.token_ids) / 2) == (path != "generate")


def test_an_adapter_answers_inside_the_constraint_whatever_the_deployment_adds(fine_tunes, path, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("strip = true\n[defaults]\necho_prompt = true\nmin_new_tokens = 30\nignore_eos = true")
    flags = ["--config", config, f"--adapter=lora={fine_tunes['lora'].folder}"]
    with Server(fine_tunes["llama"].folder, *PATHS[path], *flags) as server:
        ask = partial(server.client.generate, "Hi", regex=" [a-z]{12} ", temperature=0)
        base, tuned = ask(), ask(adapter="lora")
        assert ask(echo_prompt=True).text == "Hi" + base.text
    assert base.text != tuned.text
    for reply in (base, tuned):
        assert re.fullmatch(" [a-z]{12} ", reply.text)
        assert reply.summary.finish_reason == "eos"
