"""Tiny models through the whole engine, on the kernels and the graphs, against transformers and peft."""

import numpy as np
import pytest
import torch

from tests.gpu.support import GRAPHS, HALF, count_replays, flags_for, note_steps
from tests.support.engines import backend_for
from tests.support.models.reference import STORY, Reference
from tests.support.runners import random_sequences
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.models.lora.low_rank import LowRank

pytestmark = pytest.mark.usefixtures("quick_starts")


@pytest.mark.parametrize("name", ["gemma2", "hybrid", "gpt2"], ids=["window", "hybrid", "without a spec"])
def test_decode_and_mixed_steps_replay_graphs_and_give_transformers_answers(checkpoints, name):
    """The long prompt takes two steps."""
    reference = Reference(checkpoints[name])
    answers = [reference.answer({"prompt": STORY[n:][:n]}) for n in (2, 50, 9, 1)]
    with backend_for(checkpoints[name], *flags_for(3, 56)) as backend:
        assert backend.reason == GRAPHS
        assert backend.backend.overlap
        steps = note_steps(backend.backend.runner)
        backend.check(*((answer, None) for answer in answers))
        assert {bucket and bucket.mixed for bucket in steps} == {False, True}
        backend.check((answers[1], None), new_tokens=2)  # now over a cached prefix
    assert [(bucket.tokens, bucket.mixed) for bucket in steps[-2:]] == [(16, True), (1, False)]


def test_16_bits_pass_the_start_up_comparison(fine_tunes):
    flags = ("--dtype", HALF, *flags_for(1, 20))
    with backend_for(fine_tunes["gemma2_lora"].folder, *flags) as backend:
        assert backend.reason == GRAPHS
        assert backend.started.execution.dtype == HALF


@pytest.fixture(scope="module")
def with_adapters(fine_tunes, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "admin").write_text("an-admin-key")
    flags = ("--admin-key-file", keys, *flags_for(4, 40))
    with backend_for(fine_tunes["llama"].folder, *flags) as backend:
        assert backend.reason == GRAPHS
        yield backend


def test_adapters_that_come_after_the_capture_share_a_graph(with_adapters, fine_tunes):
    cases = [
        (fine_tunes[name].answers[0], with_adapters.load(fine_tunes[name].folder, version))
        for version, name in enumerate(["rslora", "dora", "head"], 2)
    ]
    replays = count_replays(with_adapters.backend.runner)
    with_adapters.check((fine_tunes["llama"].answers[0], None), *cases)
    assert (4, True) in replays


def test_padding_and_an_earlier_step_change_nothing(with_adapters):
    runner = with_adapters.backend.runner
    (tokens,) = random_sequences([40])
    runner.run(Batch.of([Span(tokens, 0, [0, 1, 2], 0)]))

    def decode(*positions):
        return Batch.of([Span(tokens[p : p + 1], p, [0, 1, 2][: p // 16 + 1], 1) for p in positions])

    runner.run(decode(39, 38, 37, 36))
    with torch.inference_mode():
        runner._cache.layers[0][0][36] = 7  # where the row that is now padding wrote
    before = [tensor.clone() for layer in runner._cache.layers.values() for tensor in layer]
    padded = runner.run(decode(20, 3, 9)).fetch().copy()
    after = [tensor for layer in runner._cache.layers.values() for tensor in layer]
    torch.testing.assert_close(after, before, rtol=0, atol=1e-4, equal_nan=True)
    whole = runner.run(Batch.of([Span(tokens[:21], 0, [0, 1], 21)])).fetch()
    np.testing.assert_allclose(padded, whole[[20, 3, 9]], atol=1e-3)


def test_an_adapter_too_wide_for_the_graphs_runs_without_them(with_adapters):
    runner = with_adapters.backend.runner
    down, up = 0.1 * torch.randn(257, 64), 0.1 * torch.randn(260, 257)
    wide, narrow = (
        runner.prepare({"lm_head": LowRank(down[ranks], up[:, ranks])}) for ranks in np.s_[:, :256]
    )
    last = runner.prepare({"lm_head": LowRank(down[256:], up[:, 256:])})
    replays = count_replays(runner)
    base, *adapted = (
        runner.run(Batch.of([Span([5], 0, [0], 1, a)])).fetch().copy() for a in (None, wide, narrow, last)
    )
    assert replays == [(1, False), (1, True), (1, True)]
    np.testing.assert_allclose(adapted[0] + base, adapted[1] + adapted[2], atol=1e-3)


@pytest.mark.parametrize(
    ("spans", "tokens"),
    [
        pytest.param([(1, 1), (14, 1), (1, 1)], 16, id="no padding"),
        pytest.param([(17, 0), (2, 2), (1, 1)], 32, id="a chunk without logits, and a scored one"),
        pytest.param([(1, 0), (1, 1)], 2, id="single tokens of which one has no logits"),
        pytest.param([(5, 0)], 16, id="no logits"),
        pytest.param([(1, 1), (2, 2)], 4, id="a draft"),
        pytest.param([(1, 1), (3, 2)], 4, id="a draft after a token that is computed again"),
        pytest.param([(5, 5)], None, id="more logits than sequences may run"),
    ],
    ids=str,
)
def test_a_graph_gives_and_stores_what_the_kernels_do_without_it(
    with_adapters, fine_tunes, monkeypatch, spans, tokens
):
    """Each span is its tokens and its rows of logits. Every other one has an adapter."""
    adapter = with_adapters.load(fine_tunes["head"].folder, 2).weights
    runner, texts = with_adapters.backend.runner, random_sequences([24, 24, 24])
    cache = [tensor for layer in runner._cache.layers.values() for tensor in layer]
    batch = Batch.of(
        [
            Span(texts[n][5 : 5 + count], 5, [2 * n + 1, 2 * n], logits, adapter if n % 2 else None)
            for n, (count, logits) in enumerate(spans)
        ]
    )

    @torch.inference_mode()
    def outcome():
        torch.manual_seed(0)
        for tensor in cache:
            tensor.normal_()
        return runner.run(batch).fetch().copy(), [tensor.clone() for tensor in cache]

    filling = Batch.of([Span(texts[n][:22], 0, [n, 2 + n], 1, adapter) for n in (0, 1)])
    with torch.inference_mode():  # leave the buffers full
        runner.graphs._inputs.fill(runner.graphs.buckets[-1], runner._new_context(filling))
    assert next((bucket.tokens for bucket in runner.graphs.buckets if bucket.fits(batch)), None) == tokens
    logits, stored = outcome()
    monkeypatch.setattr(runner, "graphs", None)
    expected_logits, expected_stored = outcome()
    np.testing.assert_allclose(logits, expected_logits, atol=1e-3)
    torch.testing.assert_close(stored, expected_stored, rtol=0, atol=1e-4)
