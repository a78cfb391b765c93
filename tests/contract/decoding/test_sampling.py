"""Picking tokens, and reporting how likely they were."""

import random
from functools import partial

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    SequenceBiasLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from tests.support.models.reference import STORY
from tests.support.models.scripted import prompt_for


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1e-40},
        {"temperature": 5, "top_k": 1},
        {"temperature": 5, "top_p": 0},
        {"temperature": 5, "min_p": 1},
    ],
    ids=str,
)
def test_these_are_greedy(tiny, tiny_reference, options):
    reply = tiny.client.generate("Hello", max_new_tokens=12, top_logprobs=0, **options)
    tiny_reference.answer({"prompt": "Hello"}).check(reply)


def test_penalty_and_bias_equal_transformers_and_leave_logprobs_raw(tiny, tiny_reference):
    plain = tiny_reference.answer({"prompt": STORY}, 24)
    bias = {plain.token_ids[0]: -4.0, 77: 6.0}
    expected = tiny_reference.answer(
        {"prompt": STORY}, 24, repetition_penalty=1.8, sequence_bias={(i,): b for i, b in bias.items()}
    )
    assert expected.token_ids != plain.token_ids
    options = {"temperature": 0, "max_new_tokens": 24, "top_logprobs": 0}
    expected.check(tiny.client.generate(STORY, repetition_penalty=1.8, logit_bias=bias, **options))


def test_typical_p_keeps_what_transformers_keeps(tiny, tiny_reference):
    options = {"temperature": 1, "top_k": 0, "max_new_tokens": 12, "ignore_eos": True, "seed": 1}
    reply = tiny.client.generate("Hello", typical_p=1e-6, **options)
    token_ids = [*tiny_reference.encode("Hello"), *reply.token_ids]
    logprobs = tiny_reference.logprobs(token_ids[:-1])[-12:, : tiny.client.info().vocab_size]
    # A little more is allowed, since rounding can swap the two most typical tokens.
    kept = TypicalLogitsWarper(1e-6, min_tokens_to_keep=2)(None, logprobs).isfinite()
    assert kept[range(12), reply.token_ids].all()
    assert list(reply.token_ids) != logprobs.argmax(-1).tolist()


def test_processed_logprobs_are_those_after_transformers_processors(tiny, tiny_reference):
    sampling = {"temperature": 1.7, "top_k": 30, "top_p": 0.8, "logit_bias": {77: 3.0}, "seed": 1}
    ask = partial(tiny.client.generate, "Hello", max_new_tokens=12, ignore_eos=True, **sampling)
    reply = ask(processed_logprobs=True)
    assert reply.token_ids == ask().token_ids
    token_ids = [*tiny_reference.encode("Hello"), *reply.token_ids]
    raw = tiny_reference.logprobs(token_ids[:-1])[-12:, : tiny.client.info().vocab_size]
    warpers = [TemperatureLogitsWarper(1.7), TopKLogitsWarper(30), TopPLogitsWarper(0.8)]
    processors = LogitsProcessorList([SequenceBiasLogitsProcessor([[[77], 3.0]]), *warpers])
    expected = processors(torch.zeros(12, 1, dtype=torch.long), raw).log_softmax(-1)
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(
        expected[range(12), reply.token_ids].tolist(), abs=3e-4
    )


def test_each_seed_equals_its_solo_run_whatever_its_neighbours_do(tiny, monkeypatch):
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    ask = partial(tiny.client.generate, "Hello", temperature=1.5, max_new_tokens=20, ignore_eos=True)
    penalties = {"repetition_penalty": 3, "presence_penalty": 2, "frequency_penalty": 2}
    requests = [
        {"seed": 7},
        {"seed": 7},
        {"seed": 8},
        {},
        {"seed": 0},
        {"seed": -1},
        {"seed": 7, **penalties},
    ]
    together, _ = tiny.together([partial(ask, **request) for request in requests])

    for request, reply in zip(requests, together, strict=True):
        assert reply.summary.seed == request.get("seed", reply.summary.seed)
        assert ask(**{**request, "seed": reply.summary.seed}).token_ids == reply.token_ids
    assert together[0].token_ids == together[1].token_ids
    assert len({reply.token_ids for reply in together}) == len(requests) - 1
    assert 0 <= together[3].summary.seed < 2**53


def test_top_k_off_and_above_the_vocabulary_agree(tiny):
    ask = partial(tiny.client.generate, "Hello", temperature=3, seed=3, max_new_tokens=20)
    assert ask(top_k=0).token_ids == ask(top_k=10**6).token_ids != ask(top_k=5).token_ids


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1, "top_k": 0}], ids=str)
def test_spare_embedding_rows_are_never_picked(scripted, options):
    reply = scripted.client.generate(prompt_for("spare"), top_logprobs=20, **options)
    assert reply.text == "real"
    assert reply.logprobs[0].logprob < -10  # the raw logits did prefer a spare row
    assert max(top.token_id for top in reply.logprobs[0].top_logprobs) < scripted.client.info().vocab_size


def test_prompt_and_top_logprobs_equal_transformers(tiny, tiny_reference):
    ask = partial(tiny.client.generate, STORY * 2, max_new_tokens=3, temperature=0, top_logprobs=4)
    ask()  # a cached prefix has no logits, and must not leave a gap
    reply = ask(prompt_logprobs=True)
    entries = [*reply.prompt_logprobs, *reply.logprobs]
    token_ids = [*tiny_reference.encode(STORY * 2), *reply.token_ids]
    assert [entry.token_id for entry in entries] == token_ids
    assert (entries[0].logprob, entries[0].top_logprobs) == (None, ())
    for entry, row in zip(entries[1:], tiny_reference.logprobs(token_ids[:-1]), strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=3e-4)
        best = row.topk(4)
        assert [top.token_id for top in entry.top_logprobs] == best.indices.tolist()
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best.values.tolist(), abs=3e-4)


def test_logprobs_come_only_when_asked_for(tiny):
    reply = tiny.client.generate("Hello", max_new_tokens=2)
    assert reply.logprobs == reply.prompt_logprobs == ()
