from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    PreTrainedTokenizerFast,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from tests.support.jobs import byte_vocabulary
from tokenwire_server.api.errors import InvalidRequestError, NonFiniteLogitsError
from tokenwire_server.api.request import Sampling, TokenRules
from tokenwire_server.decoding.host_sampling import _locate, candidates, logprobs_of, sample, sample_rows
from tokenwire_server.decoding.sampler import Sampler
from tokenwire_server.decoding.sampler_io import Draws
from tokenwire_server.prompts.vocabulary import Vocabulary


def logits_with(values):
    logits = np.full(byte_vocabulary().size, -50, np.float32)
    logits[list(values)] = list(values.values())
    return logits


def picks(logits, count, history=(), vocabulary=None, **sampling):
    sampler = Sampler(Sampling(**sampling), 5, history, vocabulary or byte_vocabulary(), TokenRules())
    return [sampler.advance(sample(logits, sampler.next_input())) for _ in range(count)]


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    temperature=st.sampled_from([0.05, 0.7, 1.0, 4.0]),
    top_k=st.sampled_from([0, 1, 5, 50, 1000]),
    top_p=st.sampled_from([0.0, 0.1, 0.9, 0.99, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 0.5]),
    typical_p=st.sampled_from([1.0, 1.0, 1e-6, 0.2, 0.95]),
    size=st.sampled_from([300, 2100]),
)
def test_the_distribution_equals_transformers(seed, temperature, top_k, top_p, min_p, typical_p, size):
    scores = np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)
    warpers = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or size), TopPLogitsWarper(top_p)]
    warpers += [MinPLogitsWarper(min_p), *([TypicalLogitsWarper(typical_p)] if typical_p < 1 else [])]
    warped = LogitsProcessorList(warpers)(None, torch.tensor(scores)[None].double())

    token_ids, weights = candidates(
        scores, Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, typical_p=typical_p)
    )
    ours = np.zeros(size)
    ours[token_ids] = weights / weights.sum()
    np.testing.assert_allclose(ours, warped[0].softmax(-1), atol=1e-5)

    draws = Draws(size, np.array([[temperature, top_k, top_p, min_p, typical_p, seed / 2**33]]))
    plain = draws.input_of(0)
    drawn = sample(scores, replace(plain, top_logprobs=8, processed_logprobs=True))
    logprobs = warped[0].log_softmax(-1)
    assert drawn.token_id == sample(scores, plain).token_id
    assert drawn.logprob == pytest.approx(logprobs[drawn.token_id].item(), abs=1e-3)
    best = [
        (int(i), pytest.approx(value.item(), abs=1e-3)) for value, i in zip(*logprobs.topk(8), strict=True)
    ]
    likely = int((logprobs > -80).sum())  # float32 loses the rest
    assert [*drawn.top[:likely]] == best[:likely]
    assert np.isfinite([logprob for _, logprob in drawn.top]).all()


@pytest.mark.parametrize("allowed", [3, 200])
@pytest.mark.parametrize("temperature", [0, 0.5])
def test_processed_logprobs_follow_the_mask_and_a_forced_token_is_certain(allowed, temperature):
    scores = np.arange(300, dtype=np.float32)
    plain = Draws(300, np.array([[temperature, 0, 1, 0, 1, 0.9]])).input_of(0)
    mask = (scores >= 50) & (scores < 50 + allowed)
    inputs = replace(plain, allowed=mask, top_logprobs=4, processed_logprobs=True)
    expected = (torch.tensor(scores[mask]) / (temperature or 1)).log_softmax(0).flip(0)[:4].tolist()
    drawn = sample(scores, inputs)
    assert dict(drawn.top) == pytest.approx({49 + allowed - i: v for i, v in enumerate(expected)}, abs=1e-5)
    assert (drawn.token_id, drawn.logprob) == drawn.top[0]
    assert sample(scores, replace(inputs, forced=7)) == (7, True, True, 0, ((7, 0),))


@pytest.mark.parametrize("typical_p", [0, 0.1])
def test_typical_p_may_drop_the_best_token_and_keeps_ties(typical_p):
    scores = np.array([np.log(4), *[0] * 10, -np.inf], np.float32)
    token_ids, _ = candidates(scores, Sampling(temperature=1, typical_p=typical_p))
    assert token_ids.tolist() == [*range(1, 11)]


def test_top_p_cuts_through_a_tie():
    token_ids, _ = candidates(np.zeros(10, np.float32), Sampling(temperature=1, top_k=0, top_p=0.45))
    assert token_ids.tolist() == [0, 1, 2, 3, 4]


@given(st.integers(0, 2**32), st.sampled_from([0, 0.3, 0.77, 1 - 2**-53]))
def test_a_long_list_of_weights_is_searched_as_one_running_sum_would_be(seed, share):
    draw = np.random.default_rng(seed)
    # Small whole numbers add up exactly, and the zeros must never be picked.
    weights = np.pad(draw.integers(0, 3, 3000), draw.integers(0, 900, 2)).astype(np.float32)
    bounds = weights.cumsum(dtype=np.float64)
    assert _locate(weights, share) == bounds.searchsorted(share * bounds[-1], side="right")


def test_picks_follow_the_distribution():
    shares = {10: 0.6, 20: 0.3, 259: 0.1}
    counts = Counter(picks(logits_with({i: np.log(p) for i, p in shares.items()}), 5000, temperature=1))
    assert {i: count / 5000 for i, count in counts.items()} == pytest.approx(shares, abs=0.02)


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"presence_penalty": 1.5}, [10, 20, 10, 10, 10]),
        ({"frequency_penalty": 0.6}, [10, 10, 20, 10, 20]),
        ({"repetition_penalty": 2}, [20, 10, 10, 10, 10]),
    ],
    ids=str,
)
def test_only_the_repetition_penalty_sees_the_prompt(penalty, expected):
    assert picks(logits_with({10: 3, 20: 2}), 5, history=[10], temperature=0, **penalty) == expected


def test_ngrams_that_bar_every_token_are_an_error():
    with pytest.raises(InvalidRequestError, match="leaves no token"):
        picks(logits_with({10: 3}), 1, history=range(byte_vocabulary().size), no_repeat_ngram_size=1)


@pytest.mark.parametrize(
    ("rules", "edited"),
    [(TokenRules(), []), (TokenRules(last=1), [3]), (TokenRules(first=9, not_first=[10]), [0, 1])],
)
def test_a_rule_costs_only_the_tokens_that_it_applies_to(rules, edited):
    sampler = Sampler(Sampling(), 0, [0], byte_vocabulary(), rules, token_limit=4)
    for position in range(4):
        assert sampler.edits_logits == (position in edited)
        sampler.advance(sample(logits_with({10: 3}), sampler.next_input()))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_logits_are_an_error(value):
    with pytest.raises(NonFiniteLogitsError):
        picks(logits_with({10: 3, 200: value}), 1, temperature=0)


def test_a_gap_in_the_tokenizers_ids_is_never_picked_or_listed():
    core = Tokenizer(models.BPE({"a": 0, "b": 1, "d": 3}, []))
    vocabulary = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=core), 5)
    logits = np.array([0, 1, 9, 2, 9], np.float32)
    assert set(picks(logits, 100, vocabulary=vocabulary, temperature=5)) == {0, 1, 3}
    assert [token_id for token_id, _ in logprobs_of(logits, 0, 20, vocabulary.size, vocabulary.gaps)[1]] == [
        3,
        1,
        0,
    ]


@given(st.integers(0, 2**32), st.sampled_from([300, 20_000]))
def test_rows_that_are_sampled_together_get_what_each_gets_alone(seed, size):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 3, (9, size + 2)).astype(np.float32).round()
    logits[:, size:] = 100  # padding
    logits[random.integers(9), random.integers(size + 2)] = random.choice([0, np.nan, -np.inf])
    choices = [[0, 0.7, 2], [0, 50], [1, 0.9], [0, 0.05], [1, 1, 0.9]]
    draws = Draws(size, np.array([[*map(random.choice, choices), random.random()] for _ in logits]))
    rows = [row for row in range(9) if random.random() < 0.8]
    edits = {row: replace(draws.input_of(row), forced=row) for row in rows if random.random() < 0.2}
    alone = [sample(logits[row], edits.get(row) or draws.input_of(row)) for row in rows]
    assert sample_rows(logits, rows, edits, draws) == alone
