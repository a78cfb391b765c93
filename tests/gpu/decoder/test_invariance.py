"""A 4-bit model's bits do not depend on a row's batch, its bucket, or how its prompt was cut.

The interpreter shows that the splits and their order are fixed. Only a card shows what its compiler and its
tensor cores make of them.
"""

from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.gpu.support import KERNELS
from tests.support.devices import DEVICE, REAL_GPU
from tests.support.engines import backend_for
from tests.support.models.int4 import save_4_bit
from tests.support.runners import random_sequences, random_updates
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.runners.torch.kernels import attention
from tokenwire_server.runners.torch.kernels.context import KernelContext
from tokenwire_server.runners.torch.kernels.self_test import AttentionShape, random_step
from tokenwire_server.runners.torch.operations import Scoring

pytestmark = pytest.mark.usefixtures("tensor_cores", "quick_starts")

# float32 shows every difference. On a card it has no tensor cores, so 16 bits are another case there.
DTYPES = [torch.float32, *[torch.bfloat16] * REAL_GPU]
CHUNK = 11


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("cached", "options"),
    [(4220, {}), (378, {"window": 200, "softcap": 5.0, "sinks": torch.tensor([0.5, 3.0], device=DEVICE)})],
    ids=["more segments than splits", "window, softcap and sinks"],
)
def test_a_position_has_the_same_bits_in_any_chunk_and_when_decoded(cached, options, dtype, monkeypatch):
    """The chunk crosses the end of a segment."""
    scoring = Scoring(0.25, batch_invariant=True, **options)
    batch, rows, cache = random_step(AttentionShape(2, 1, 64, 64, scoring, dtype, DEVICE), [(cached, CHUNK)])
    table = batch.block_tables[0].tolist()

    def attended(first, end, as_draft=False):
        step = KernelContext(Batch.of([Span([0] * (end - first), cached + first, table, 0)]), {})
        step.decodes_all = as_draft
        step.store(*(part[first:end] for part in rows[1:]), cache, scoring.window)
        return step.attend(rows[0][first:end], cache, scoring)

    whole = attended(0, CHUNK)
    assert torch.equal(attended(1, 3), whole[1:3])
    assert torch.equal(attended(1, CHUNK, as_draft=True), whole[1:])
    for row, programs in ((2, 2048), (CHUNK - 1, 1)):  # as in the smallest bucket, and in the largest
        monkeypatch.setattr(attention, "_PROGRAMS", programs)
        assert torch.equal(attended(row, row + 1), whole[row : row + 1])


@pytest.mark.parametrize(
    ("kind", "dtype"), [("nf4", "float32"), ("gptq", "bfloat16" if REAL_GPU else "float16")]
)
def test_a_4_bit_model_with_adapters_has_the_same_logits_under_any_load(kind, dtype, one_layer, tmp_path):
    if kind == "gptq":
        save_4_bit(tmp_path, kind, num_hidden_layers=1)
    model = [tmp_path] if kind == "gptq" else [one_layer[0], "--quantize", kind]
    flags = (
        "--runner",
        "torch",
        "--dtype",
        dtype,
        "--max-running",
        2,
        "--max-context",
        8,
        "--cuda-graphs",
        "off",
    )
    with backend_for(*model, *flags) as backend:
        assert backend.reason == KERNELS
        runner = backend.backend.runner
        runner.allocate(10)
        (long, short), blocks = random_sequences([135, 4]), [*range(9)]
        ours, other = (runner.prepare(random_updates(runner.layers(), rank)) for rank in (3, 20))
        alone = runner.run(Batch.of([Span(long, 0, blocks, 35, ours)])).fetch().copy()
        rows = []
        for turn, (start, end) in enumerate(pairwise([0, 101, 131, 132, 135])):
            chunk = Span(long[start:end], start, blocks, end - max(start, 100), ours)
            beside = Span(short[turn : turn + 1], turn, [9], 1, other)
            rows.append(runner.run(Batch.of([beside, chunk])).fetch()[1:].copy())
    np.testing.assert_array_equal(np.concatenate(rows), alone)
