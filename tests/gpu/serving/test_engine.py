"""Tiny models through the whole engine, on the kernels and the graphs, against transformers and peft."""

import numpy as np
import pytest
import torch

from tests.support.devices import REAL_GPU
from tests.support.engines import backend_for
from tests.support.models.reference import INPUTS, Reference
from tests.support.runners import random_sequences
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.models.lora.low_rank import LowRank

AT_FULL_SPEED = "batching on the torch runner with Triton kernels and CUDA graphs"
SMALL = ("--max-running", 4, "--max-context", 64)


def count_replays(runner, mixed=False):
    """A list that gets the padded size of each decode or mixed replay, and whether it had adapters."""
    seen, replays = [], runner.graphs._replays
    for (bucket, adapted), replay in [*replays.items()]:
        if bucket.mixed == mixed:
            replays[bucket, adapted] = lambda k=(bucket.tokens, adapted), r=replay: seen.append(k) or r()
    return seen


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_answers_equal_transformers(checkpoints, name):
    reference = Reference(checkpoints[name])
    answers = [reference.answer(entry) for entry in INPUTS[::2]]
    with backend_for(checkpoints[name], *SMALL) as backend:
        assert backend.reason.startswith(AT_FULL_SPEED), backend.reason
        assert backend.backend.overlap
        replays = count_replays(backend.backend.runner)
        backend.check(*((answer, None) for answer in answers), new_tokens=6)
        assert (4, False) in replays
        backend.check((answers[2], None))  # now over a cached prefix
        assert replays[-1] == (1, False)


def test_16_bits_pass_the_start_up_comparison(fine_tunes):
    dtype = "bfloat16" if REAL_GPU else "float16"
    flags = ("--dtype", dtype, "--max-running", 1, "--max-context", 32)
    with backend_for(fine_tunes["gemma2_lora"].folder, *flags) as backend:
        assert backend.reason.startswith(AT_FULL_SPEED), backend.reason
        assert backend.started.execution.dtype == dtype


@pytest.fixture(scope="module")
def with_adapters(fine_tunes, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "admin").write_text("an-admin-key")
    flags = ("--admin-key-file", keys, "--max-running", 4, "--max-context", 64)
    with backend_for(fine_tunes["llama"].folder, *flags) as backend:
        assert backend.reason.startswith(AT_FULL_SPEED), backend.reason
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
    before = [tensor.clone() for layer in runner._cache.layers for tensor in layer]
    padded = runner.run(decode(20, 3, 9)).fetch().copy()
    after = [tensor for layer in runner._cache.layers for tensor in layer]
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


def test_a_served_qlora_runs_in_the_graphs(fine_tunes):
    with backend_for(fine_tunes["qlora"].folder, "--max-running", 1, "--max-context", 48) as backend:
        assert backend.reason.startswith(AT_FULL_SPEED), backend.reason
        replays = count_replays(backend.backend.runner)
        backend.check((fine_tunes["qlora"].answers[0], None))
    assert replays == [(1, True)] * 3
