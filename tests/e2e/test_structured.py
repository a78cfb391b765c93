"""Constraints on real models. `benchmarks.structured` takes the same measure over 200 samples."""

import pytest

from benchmarks.schemas import CASES
from benchmarks.structured import hot_samples, is_valid
from tests.support.models.checkpoints import SMOL
from tests.support.server import Server
from tokenwire import InvalidRequestError


def test_hot_samples_that_end_are_valid():
    with Server(SMOL) as server:
        samples = hot_samples(server.client, range(len(CASES)), token_limit=160)
    ended = [(name, reply.text) for name, reply in samples if reply.summary.finish_reason == "eos"]
    assert [name for name, text in ended if not is_valid(name, text)] == []
    # The limit is tight to save time, and schemas that leave the length open can outlast it.
    assert len(ended) > len(CASES) / 2


def test_an_encoder_decoder_starts_its_text_as_it_always_does():
    prompt = "Translate to German: The house is small."
    with Server("google/flan-t5-small") as server:
        ask = server.client.generate
        free = ask(prompt, temperature=0)
        held = ask(prompt, temperature=0, choices=[free.text, "Nein."])
        assert (held.text, held.token_ids) == (free.text, free.token_ids)
        assert ask(prompt, json_schema={"const": "ja"}).text == '"ja"'
        with pytest.raises(InvalidRequestError, match="none of the tokens"):  # it has no braces
            ask(prompt, json_schema={"type": "object"})
