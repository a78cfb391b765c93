"""The sampling kernels against the host's sampler. Run as a module, this compiles them ahead of time."""

import itertools

import numpy as np
import pytest
import torch

from tests.support.devices import DEVICE
from tokenwire_server.api.request import Sampling
from tokenwire_server.decoding import host_sampling
from tokenwire_server.decoding.sampler_io import SamplerInput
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


@pytest.mark.parametrize(("columns", "size"), [(300, 297), (128_256, 128_256), (262_208, 262_145)])
def test_the_self_test_passes(columns, size):
    sampling.self_test(columns, size, torch.device(DEVICE))
