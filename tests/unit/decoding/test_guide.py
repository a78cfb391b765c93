"""Masks, and picking under them."""

import json

import numpy as np
import pytest

from tests.support.jobs import byte_vocabulary
from tests.support.models.tokenizers import SPECIALS
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.request import Constraint, Sampling, TokenRules
from tokenwire_server.decoding import sampler
from tokenwire_server.decoding.constraints import guide
from tokenwire_server.decoding.constraints.depth import MAX_DEPTH
from tokenwire_server.decoding.constraints.grammar import grammar_of
from tokenwire_server.decoding.host_sampling import sample

END = 1
VOCABULARY = byte_vocabulary().ending_at([END])
COMPILER = guide.GrammarCompiler(VOCABULARY, starts_text=False)


def compiled(kind, *texts):
    return COMPILER.compile(grammar_of(Constraint(kind, texts)), VOCABULARY, Sampling())


def takes(place, text):
    for token_id in [*(len(SPECIALS) + byte for byte in text.encode()), END]:
        if not place.allowed()[token_id]:
            return False
        place.advance(token_id)
    return True


def schema_takes(schema, value):
    return takes(compiled("json_schema", json.dumps(schema)), json.dumps(value))


def test_a_bound_that_a_double_cannot_hold_is_rounded_inwards():
    schema = {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 7}
    assert [schema_takes(schema, 2**53 + n) for n in (0, 4, 8)] == [False, True, False]
    assert schema_takes({"properties": {"const": schema}, "default": {"enum": 2**60}}, {"const": 2**53 + 4})


def test_overlapping_alternatives_are_taken_if_the_caller_says_so():
    schema = {"oneOf": [{"type": "integer"}, {"type": "number"}], "x-guidance": {"coerce_one_of": True}}
    assert schema_takes(schema, 1)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (
            {"properties": {f"p{n}": {"type": "string"} for n in range(500)}},
            "500 optional properties has; make",
        ),
        ({"type": "string", "allOf": [{"pattern": f"{x}.{{40}}$"} for x in "abcd"]}, "too complex to match"),
    ],
)
def test_a_limit_of_llguidances_is_told_by_its_cause(schema, cause):
    with pytest.raises(InvalidRequestError, match=f"cannot be enforced: it.*{cause}"):
        schema_takes(schema, {"p0": "a"})


def test_an_empty_choice_is_a_choice():
    assert [takes(compiled("choices", "", "ab"), text) for text in ("", "a", "ab")] == [True, False, True]


def test_only_brackets_that_are_open_and_outside_strings_are_depth():
    assert schema_takes({}, ['"' + "[" * 2 * MAX_DEPTH, *[[]] * 2 * MAX_DEPTH])
    for levels, taken in {MAX_DEPTH: True, MAX_DEPTH + 1: False}.items():
        assert schema_takes({}, ["\\", json.loads("[" * (levels - 1) + "]" * (levels - 1))]) == taken


@pytest.mark.parametrize(("seconds", "refused"), [(0.5 * guide.MASK_SECONDS, False), (0.1, True)])
def test_masks_that_stay_slow_are_stopped(monkeypatch, seconds, refused):
    place = compiled("regex", "a*")
    monkeypatch.setattr(guide.time, "thread_time", iter(np.arange(1000) * seconds).__next__)
    assert takes(place, "a" * 5)
    if refused:
        with pytest.raises(InvalidRequestError, match="more than 20 ms a token"):
            takes(place, "a" * 300)
    else:
        assert takes(place, "a" * 300)


@pytest.mark.parametrize("regex", ["[a-h]", "[^a-h]"], ids=["few allowed", "most allowed"])
@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"top_k": 3}, {"top_k": 50}, {"top_k": 0, "top_p": 0.8, "min_p": 0.1}]
)
def test_a_pick_is_the_one_that_banning_the_other_tokens_gives(regex, options):
    sampling = Sampling(**{"temperature": 0.7} | options)
    for seed in range(20):
        place = compiled("regex", regex)
        logits = np.random.default_rng(seed).normal(size=VOCABULARY.size).astype(np.float32)
        banned = TokenRules(never=np.flatnonzero(~place.allowed()).tolist())
        held = sampler.Sampler(sampling, seed, [], VOCABULARY, TokenRules(), place)
        free = sampler.Sampler(sampling, seed, [], VOCABULARY, banned)
        assert sample(logits, held.next_input()) == sample(logits, free.next_input())
