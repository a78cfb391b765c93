"""A draft's rows get the sampler inputs that they would get one token at a time."""

from dataclasses import astuple

import numpy as np
import pytest

from tests.support.jobs import byte_vocabulary
from tests.support.models.tokenizers import SPECIALS
from tokenwire_server.api.request import Constraint, Sampling, TokenRules
from tokenwire_server.decoding.constraints.grammar import grammar_of
from tokenwire_server.decoding.constraints.guide import GrammarCompiler
from tokenwire_server.decoding.sampler import Sampler
from tokenwire_server.decoding.sampler_io import SamplerOutput
from tokenwire_server.decoding.thought import Phase, ThoughtGuide, ThoughtTokens
from tokenwire_server.prompts.forms.thinking import Thinking

VOCABULARY = byte_vocabulary().ending_at([1])
COMPILER = GrammarCompiler(VOCABULARY, starts_text=False)


def ids(text):
    return [len(SPECIALS) + byte for byte in text.encode()]


def lists():
    return COMPILER.compile(
        grammar_of(Constraint("json_schema", ['{"type": "array"}'])), VOCABULARY, Sampling()
    )


def thought():
    return ThoughtGuide(ThoughtTokens(Thinking("<t>", "</t>"), VOCABULARY, ids), Phase.START, 2, lists(), ())


def sampler_of(guide=lambda: None, rules=None, **sampling):
    sampling = Sampling(temperature=1, **sampling)
    return Sampler(sampling, 7, ids("ab"), VOCABULARY, rules or TokenRules(), guide(), token_limit=3)


def plain(inputs):
    return inputs and [each.tolist() if isinstance(each, np.ndarray) else each for each in astuple(inputs)]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("abab", {}),
        ("abab", {"repetition_penalty": 1.3, "frequency_penalty": 0.5}),
        ("abab", {"no_repeat_ngram_size": 2, "min_new_tokens": 2}),
        ("abab", {"rules": TokenRules(last=1)}),
        ('[[1], "a"]', {"guide": lists}),
        ("<t>ab</t>[1]", {"guide": thought}),
    ],
)
def test_looking_ahead_gives_each_rows_input_and_changes_nothing(text, options):
    looking, walking, draft = sampler_of(**options), sampler_of(**options), ids(text)
    expected, uniforms = [], []
    for token_id in [*draft, None]:
        expected.append(plain(walking.next_input() if walking.edits_logits else None))
        uniforms.append(walking.uniform())
        if token_id:
            walking.advance(SamplerOutput(token_id))
    for start, token_id in enumerate(draft):
        assert [*map(plain, looking.inputs_along(draft[start:]))] == expected[start:]
        assert [*map(looking.uniform, range(len(uniforms) - start))] == uniforms[start:]
        looking.advance(SamplerOutput(token_id))


def test_the_inputs_end_at_a_token_that_the_grammar_forbids():
    assert len(sampler_of(lists).inputs_along(ids("[1}2]"))) == 3
