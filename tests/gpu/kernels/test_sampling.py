"""The sampling kernels against the host's sampler."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.devices import DEVICE
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.api.request import Sampling
from tokenwire_server.decoding import host_sampling
from tokenwire_server.decoding.sampler_io import BELOW_ONE, GREEDY_BELOW, SamplerInput
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.kernels import sampling

# No top-p is a round fraction, at which a run of ties would be cut by rounding alone.
CHOICES = {
    "temperature": [0, 0.05, 0.7, 0.7, 4.0, 4.0],
    "top_k": [0, 0, 0, 1, 5, 50, 1500, 10**6],
    "top_p": [0.0, 0.1013, 0.9007, 0.9007, 1.0, 1.0],
    "min_p": [0.0, 0.0, 0.0, 0.05, 1.0],
    "typical_p": [1.0, 1.0, 1.0, 0.0, 0.2003, 0.9007],
}


def table(samplings, uniforms):
    rows = [[*(getattr(s, name) for name in CHOICES), u] for s, u in zip(samplings, uniforms, strict=True)]
    return torch.tensor(rows, dtype=torch.float64, device=DEVICE)


def drawn(scores, size, samplings, uniforms, check_finite=False):
    """The rows are strided, and +inf lies between them."""
    scores = torch.tensor(np.array(scores, np.float32), device=DEVICE)
    strided = torch.nn.functional.pad(scores, (0, 16), value=torch.inf)[:, :-16]
    tokens = torch.full((len(scores),), -7, device=DEVICE)
    sampling.draw(strided, size, table(samplings, uniforms), tokens, check_finite)
    torch.testing.assert_close(strided, scores, rtol=0, atol=0, equal_nan=True)
    return tokens.tolist()


def on_host(row, size, settings, uniform):
    ids, amounts = np.empty(0, np.int64), np.empty(0, np.float32)
    allowed = row[:size] > -np.inf
    inputs = SamplerInput(size, ids, ids, amounts, ids, ids, amounts, ids, allowed, settings, uniform, None)
    return host_sampling.sample(np.nan_to_num(row, neginf=0), inputs).token_id


def random_row(random, columns, size):
    row = random.normal(random.choice([-20, 0, 20]), random.choice([0.5, 3]), columns).astype(np.float32)
    if random.random() < 0.5:  # 16-bit logits are full of ties
        row = row.round()
    row[1:][random.random(columns - 1) < random.choice([0, 0, 0.1, 0.99])] = -np.inf
    row[size:] = 100
    return row


def random_batch(seed, rows, columns, size):
    random = np.random.default_rng(seed)
    scores = [random_row(random, columns, size) for _ in range(rows)]
    samplings = [Sampling(**{k: random.choice(v).item() for k, v in CHOICES.items()}) for _ in range(rows)]
    return scores, size, samplings, random.random(rows).tolist()


@pytest.mark.parametrize(
    ("rows", "columns", "size"), [(10, 7, 5), (60, 300, 297), (20, 2100, 2100), (30, 20_000, 19_001)]
)
def test_each_row_draws_as_the_host_does(rows, columns, size):
    scores, _, samplings, uniforms = batch = random_batch(columns, rows, columns, size)
    assert drawn(*batch) == list(map(on_host, scores, itertools.repeat(size), samplings, uniforms))


@pytest.mark.parametrize("top_k", [0, 50])
def test_a_flat_row_of_a_real_vocabulary(top_k):
    scores = torch.tensor(np.random.default_rng(0).normal(0, 1.3, (2, 151_936))).bfloat16().float().numpy()
    samplings = [Sampling(temperature=1, top_k=top_k, top_p=top_p) for top_p in (0.1013, 0.9007)]
    uniforms, expected = [], []
    for row, settings in zip(scores, samplings, strict=True):
        ids, weights = host_sampling.candidates(row[:151_665], settings)
        pick = weights[len(ids) // 3 :].argmax() + len(ids) // 3  # a heavy one, which rounding cannot miss
        uniforms.append((weights[:pick].sum(dtype=float) + weights[pick] / 2) / weights.sum(dtype=float))
        expected.append(ids[pick])
    assert drawn(scores, 151_665, samplings, uniforms) == expected


@pytest.mark.parametrize("size", [300, 20_000])
@pytest.mark.parametrize(
    ("options", "first", "last"),
    [
        ({"temperature": GREEDY_BELOW * 0.999}, 100, 100),
        ({"temperature": GREEDY_BELOW}, 100, 190),
        ({"top_k": 3}, 100, 190),
        ({"top_p": 0.45}, 100, 140),
        ({"top_p": 0.0}, 100, 100),
        ({"top_p": 0.45, "min_p": 1.0}, 100, 140),
        ({"top_p": 0.45, "typical_p": 0.0}, 100, 140),
        ({"typical_p": 0.1}, 100, 190),
    ],
)
def test_the_ends_of_what_a_filter_keeps_of_ten_ties(size, options, first, last):
    scores = np.full((2, size), -200.0)
    scores[:, 100:200:10] = 0
    assert drawn(
        scores, size, [Sampling(**{"temperature": 0.7, "top_k": 0} | options)] * 2, [0, BELOW_ONE]
    ) == [first, last]


def test_top_p_cuts_a_row_of_equal_scores_by_id():
    samplings = [Sampling(temperature=0.7, top_k=0, top_p=top_p) for top_p in (0, 0.75001)]
    assert drawn(np.zeros((2, 20_000)), 20_000, samplings, [BELOW_ONE] * 2) == [0, 15_000]


def test_a_row_draws_the_same_alone():
    scores, size, samplings, uniforms = batch = random_batch(1, 6, 300, 297)
    alone = [drawn([r], size, [s], [u])[0] for r, s, u in zip(scores, samplings, uniforms, strict=True)]
    assert drawn(*batch) == alone


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_is_reported_if_asked(value, temperature):
    scores = np.tile(np.arange(600.0), (4, 1))
    scores[0], scores[1, 3], scores[2, 599] = value, value, value
    batch = (scores, 500, [Sampling(temperature=temperature, top_p=0.1, typical_p=0.5)] * 4, [0.5] * 4)
    assert drawn(*batch, check_finite=True) == [-1, -1, -1, 499]
    assert drawn(*batch)[1:] == [3 if value == np.inf else 499, 499, 499]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.parametrize(("columns", "size"), [(7, 5), (300, 297), (9008, 9001)])
def test_any_bits_give_a_token_of_the_vocabulary(columns, size):
    _, _, samplings, uniforms = random_batch(2, 20, columns, size)
    scores = np.random.default_rng(0).integers(0, 2**32, (20, columns), np.uint32).view(np.float32)
    scores[0], scores[1], scores[2], scores[3, :size] = np.nan, np.inf, -np.inf, np.nan
    assert all(0 <= token < size for token in drawn(scores, size, samplings, uniforms))


def test_a_graph_follows_new_scores_and_settings():
    scores, tokens = torch.zeros(4, 300, device=DEVICE), torch.full((4,), -7, device=DEVICE)
    settings = torch.zeros(4, 6, dtype=torch.float64, device=DEVICE)
    work = partial(sampling.draw, scores, 297, settings, tokens, False)
    work()
    assert tokens.tolist() == [0] * 4
    replay = gpu.GraphRecorder(scores.device).record(work)
    for seed in (3, 4):
        rows, size, samplings, uniforms = random_batch(seed, 4, 300, 297)
        scores.copy_(torch.tensor(np.array(rows)))
        settings.copy_(table(samplings, uniforms))
        replay()
        assert tokens.tolist() == list(map(on_host, rows, itertools.repeat(size), samplings, uniforms))


@pytest.mark.parametrize(("columns", "size"), [(300, 297), (128_256, 128_256), (262_208, 262_145)])
def test_the_self_test_passes(columns, size):
    sampling.self_test(columns, size, torch.device(DEVICE))


@pytest.mark.parametrize(("ignored", "off"), [(1, 0), (2, 1), (3, 0), (4, 1)], ids=list(CHOICES)[1:])
@pytest.mark.parametrize("size", [300, 128_256])
def test_the_self_test_notices_a_filter_that_does_nothing(monkeypatch, size, ignored, off):
    draw = sampling.draw

    def faulty(scores, size, settings, *rest):
        settings[:, ignored] = off
        draw(scores, size, settings, *rest)

    monkeypatch.setattr(sampling, "draw", faulty)
    with pytest.raises(UnsupportedError, match="the sampling kernels drew"):
        sampling.self_test(size, size, torch.device(DEVICE))
