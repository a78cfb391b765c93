"""A batch sampled on the device against each of its rows on the host."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from tests.support.devices import DEVICE
from tests.support.engines import backend_for
from tests.support.fake_model import run_to_the_end
from tests.support.jobs import make_job
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Sampling
from tokenwire_server.decoding import host_sampling
from tokenwire_server.decoding.sampler_io import BELOW_ONE, SamplerInput
from tokenwire_server.engine.batch import HostLogits
from tokenwire_server.engine.cache.kv import KVCache
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.kernels import sampling as kernels
from tokenwire_server.runners.torch.sampling import output_of, sample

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
        top_logprobs=(top := random.choice([None, 0, 3])),
        processed_logprobs=top is not None and random.random() < 0.5,
    )


def on_device(logits, draws, kernel=None):
    table = sample(torch.tensor(np.array(logits, np.float32), device=DEVICE), draws, kernel)
    return [*map(output_of, table.tolist(), draws)]


def plain_draw(size, share=0.5, **sampling):
    ids, amounts = np.empty(0, np.int64), np.empty(0, np.float32)
    return SamplerInput(
        size,
        ids,
        ids,
        amounts,
        ids,
        ids,
        amounts,
        ids,
        None,
        Sampling(**{"temperature": 0.7} | sampling),
        share,
        None,
    )


BATCHES = st.integers(0, 2**32), st.lists(SAMPLINGS, min_size=1, max_size=6), st.sampled_from([300, 2100])


@settings(max_examples=300)
@given(*BATCHES)
def test_each_row_picks_as_the_host_does(seed, samplings, size):
    check_batch(seed, samplings, size, None)


@settings(max_examples=15)
@given(*BATCHES)
def test_the_kernels_draw_from_edited_rows_as_the_host_does(seed, samplings, size):
    check_batch(seed, samplings, size, kernels.draw)


def check_batch(seed, samplings, size, kernel):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 3, (len(samplings), size)).astype(np.float32)
    if seed % 2:  # 16-bit logits are full of ties
        logits = logits.round()
    draws = [random_draw(random, row, sampling) for row, sampling in zip(logits, samplings, strict=True)]
    for row, draw, drawn in zip(logits, draws, on_device(logits, draws, kernel), strict=True):
        assert (drawn.token_id, drawn.finite, drawn.possible) == (
            host_sampling.sample(row, draw).token_id,
            True,
            True,
        )
        if draw.processed_logprobs:
            expected = host_sampling.sample(row, draw)
            assert drawn.logprob == pytest.approx(expected.logprob, abs=1e-4)
            ours, theirs = (
                [logprob for _, logprob in each.top if logprob > -80] for each in (drawn, expected)
            )
            assert ours == pytest.approx(theirs, abs=1e-4)
            assert np.isfinite([logprob for _, logprob in drawn.top]).all()
        elif draw.top_logprobs is not None:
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
    draw = replace(plain_draw(600, top_p=0.1, typical_p=0.5), top_logprobs=2, processed_logprobs=True)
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


EDITED = {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {9: 1}}


@pytest.fixture(scope="module")
def runner(one_layer, quick_starts):
    with backend_for(one_layer[0], "--max-running", 4, "--max-context", 17) as backend:
        yield backend.backend.runner


@pytest.mark.parametrize("edits", [{}, EDITED], ids=["plain", "edited"])
def test_a_step_waits_only_for_its_tokens_and_without_edits_uploads_once(runner, monkeypatch, edits):
    uploads, downloads = [], []
    for name, noted in (("upload", uploads), ("upload_into", uploads), ("download", downloads)):
        monkeypatch.setattr(
            gpu, name, partial(lambda f, noted, *a: noted.append(1) or f(*a), getattr(gpu, name), noted)
        )
    engine = Engine(runner, Scheduler(KVCache(2), 1, 8), overlap=True)
    job, delivered = make_job([5, 6, 7], max_new_tokens=3, temperature=1, top_p=0.9, typical_p=0.9, **edits)
    engine.submit(job)
    with Waits() as waits:
        assert len(run_to_the_end(engine)) == 3
    assert (waits.count, len(Chunk.join(delivered).token_ids)) == (0, 3)
    assert len(downloads) == (6 if edits else 3)
    assert edits or len(uploads) == 3


@pytest.mark.parametrize("without", [None, "graphs", "kernel"])
def test_steps_that_run_ahead_give_the_tokens_of_the_hosts_sampler(runner, monkeypatch, without):
    """Plain and edited rows share steps, and each feeds the next step on the device."""
    requests = [{"temperature": 0}, {"top_p": 0.9007}, {"top_k": 0, **EDITED}, {"min_new_tokens": 2}]

    def replies(runner, overlap):
        engine = Engine(runner, Scheduler(KVCache(4), 4, 8), overlap=overlap)
        jobs = [
            make_job([5, 6, 7 + n], **{"max_new_tokens": 3 + n, "temperature": 3} | request)
            for n, request in enumerate(requests)
        ]
        for job, _ in jobs:
            engine.submit(job)
        run_to_the_end(engine)
        return [Chunk.join(delivered).token_ids for _, delivered in jobs]

    on_the_host = SimpleNamespace(run=lambda batch: HostLogits(runner.run(batch).fetch(), batch.draws))
    expected = replies(on_the_host, overlap=False)
    if without:
        monkeypatch.setattr(runner if without == "graphs" else runner.sampler, without, None)
    assert replies(runner, overlap=True) == expected
    assert [*map(len, expected)] == [3, 4, 5, 6]
