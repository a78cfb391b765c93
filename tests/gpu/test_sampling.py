"""A batch sampled on the device against each of its rows on the host."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from tests.support.devices import DEVICE
from tests.support.engines import backend_for
from tests.support.jobs import make_job
from tokenwire_server.api.request import Sampling
from tokenwire_server.decoding import host_sampling
from tokenwire_server.decoding.sampler_io import BELOW_ONE, SamplerInput
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.kv_cache import KVCache
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.runners.torch.sampling import sample

SPARE_ROWS = 3
GAPS = np.array([5])
SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 0.05, 0.7, 4.0]),
    top_k=st.sampled_from([0, 1, 5, 50, 1500, 10**6]),
    # None is a round fraction, at which a run of ties would be cut by rounding alone.
    top_p=st.sampled_from([0.0, 0.1013, 0.9007, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    typical_p=st.sampled_from([1.0, 1.0, 0.0, 0.2003, 0.9007]),
    repetition_penalty=st.sampled_from([1.0, 1.5]),
)


def random_draw(random, logits, sampling):
    size = len(logits) - SPARE_ROWS

    def some():  # among the best, where they matter
        return random.choice(logits[:size].argsort()[-12:], random.choice([0, 4]), replace=False)

    def amounts(ids):
        return random.integers(-3, 3, len(ids)).astype(np.float32)

    biased, counted = some(), some()
    allowed = random.random(size) < share if (share := random.choice([0, 0, 0.1, 0.9])) else None
    return SamplerInput(
        *(size, GAPS, biased, amounts(biased), some(), counted, amounts(counted), np.append(GAPS, some())),
        *(allowed, sampling, random.random(), 7 if random.random() < 0.1 else None),
        top_logprobs=random.choice([None, 0, 3]),
    )


def on_device(logits, draws):
    return sample(torch.tensor(np.array(logits, np.float32), device=DEVICE), draws)


def plain_draw(size, share=0.5, **sampling):
    ids, amounts = np.empty(0, np.int64), np.empty(0, np.float32)
    return SamplerInput(
        size, ids, ids, amounts, ids, ids, amounts, ids, None, Sampling(**sampling), share, None
    )


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.lists(SAMPLINGS, min_size=1, max_size=6), st.sampled_from([300, 2100]))
def test_each_row_picks_as_the_host_does(seed, samplings, size):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 3, (len(samplings), size)).astype(np.float32)
    if seed % 2:  # 16-bit logits are full of ties
        logits = logits.round()
    draws = [random_draw(random, row, sampling) for row, sampling in zip(logits, samplings, strict=True)]
    for row, draw, drawn in zip(logits, draws, on_device(logits, draws), strict=True):
        assert (drawn.token_id, drawn.finite, drawn.possible) == (
            host_sampling.sample(row, draw).token_id,
            True,
            True,
        )
        if draw.top_logprobs is not None:
            logprobs = torch.tensor(row).log_softmax(0).numpy()
            assert drawn.logprob == pytest.approx(logprobs[drawn.token_id], abs=1e-5)
            best = np.sort(np.delete(logprobs[: draw.size], GAPS))[::-1][: draw.top_logprobs]
            assert [logprob for _, logprob in drawn.top] == pytest.approx(best, abs=1e-5)
            assert [logprobs[token_id] for token_id, _ in drawn.top] == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize(("share", "token_id"), [(0, 600), (BELOW_ONE, 604)])
def test_the_extreme_random_numbers_pick_a_token_that_was_kept(share, token_id):
    logits = np.full((1, 1500), -200.0)
    logits[0, 600:610] = 0
    assert on_device(logits, [plain_draw(1500, share, top_k=0, top_p=0.5)])[0].token_id == token_id


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_bad_row_is_reported_and_harms_no_other(value):
    logits = np.tile(np.arange(600.0), (4, 1))
    logits[0], logits[1, 3] = value, value
    draw = replace(plain_draw(600, top_p=0.1, typical_p=0.5), top_logprobs=2)
    drawn = on_device(logits, [draw, draw, replace(draw, allowed=np.zeros(600, np.bool_)), draw])
    assert [entry.finite for entry in drawn] == [False, False, True, True]
    assert (drawn[2].possible, drawn[3].possible, drawn[3].token_id) == (False, True, 599)


class Waits(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = ("cpu", "item", "nonzero", "__bool__", "__int__", "__float__", "__index__")
        self.count += function.__name__ in waits
        return function(*args, **(kwargs or {}))


def test_a_step_waits_for_the_device_once(checkpoints):
    options = {
        "temperature": 1,
        "top_p": 0.9,
        "typical_p": 0.9,
        "repetition_penalty": 1.2,
        "presence_penalty": 1,
    }
    counts = []
    with backend_for(checkpoints["llama"], "--max-running", 2, "--max-context", 32) as backend:
        engine = Engine(backend.backend.runner, Scheduler(KVCache(2), 1, 8))
        engine.submit(make_job([5, 6, 7], max_new_tokens=3, logit_bias={9: 1}, **options)[0])
        for _ in range(3):
            with Waits() as waits:
                assert engine.step()
            counts.append(waits.count)
    assert counts == [1, 1, 1]
