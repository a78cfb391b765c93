"""Which token prompt lookup guesses."""

from functools import cache, reduce

import pytest
from transformers import AutoTokenizer

from tests.support.jobs import vocabulary_of
from tests.support.models.checkpoints import SMOL
from tokenwire_server.engine.speculation.text.prompt_lookup import PromptLookup


@cache
def smol():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    return tokenizer, vocabulary_of(tokenizer)


def guessed(prompt, reply, count):
    tokenizer, vocabulary = smol()
    lookup = reduce(
        PromptLookup.after, tokenizer.encode(reply), PromptLookup.of(vocabulary, tokenizer.encode(prompt))
    )
    guesses = []
    while len(guesses) < count and (guess := lookup.guess()) is not None:
        guesses.append(guess)
        lookup = lookup.after(guess)
    return tokenizer.convert_ids_to_tokens(guesses)


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("So one two three four five. A three four six.", " one two three four", [" five", "."]),
        ("Go tick tock tick tock", "", [" tick", " to", "ck", " tick", " to", "ck", " tick"]),
        ("I am Laura Stevenson of Stephens-Lara.", '{"name": "L', ["aura", " Stevenson"]),
        ("Fix: we saw teh cat, the dog, a cat hat.", " we saw teh cat, the dog", [",", " a", " cat"]),
        ("Fix: so we all saw teh cat and a cat hat.", "\nso we all saw the cat", [" and", " a"]),
    ],
    ids=["longest match", "a loop", "a word split anew", "a copy", "a copy resumes after a correction"],
)
def test_the_guesses_go_on_with_the_earlier_text(prompt, reply, expected):
    assert [token.replace("Ġ", " ") for token in guessed(prompt, reply, len(expected))] == expected


def test_a_text_without_repeats_gives_no_guess():
    assert guessed("Quick brown", " foxes", 1) == guessed("x", "", 1) == []


def test_ids_without_a_token_are_followed():
    _, vocabulary = smol()
    assert PromptLookup.of(vocabulary, [0xD800, 500, 262_143, 600, 0xD800, 500]).guess() == 262_143
