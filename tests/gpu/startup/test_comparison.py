"""The start-up comparison forgives a mixture of experts a few rows, and no fault that has a pattern."""

from dataclasses import replace

import numpy as np
import pytest

from tests.gpu.support import GRAPHS, saved
from tests.support.engines import backend_for
from tests.support.fake_model import WINDOW, FakeRunner, logits_after
from tests.support.models.families import random_family_model
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import HostLogits
from tokenwire_server.runners.torch.graphs import StepGraphs
from tokenwire_server.startup.comparison import Comparison, Expected

TOKENS = [4 + n % 33 for n in range(300)]
LOGITS = {p: logits_after(TOKENS[: p + 1], TOKENS[: p + 1][-WINDOW:]) for p in range(len(TOKENS))}


class Spoiled:
    """The fake model, with `value` in the rows that `wrong(position, is a decode row)` picks."""

    def __init__(self, wrong, value=0.0):
        self._wrong, self._value = wrong, value

    def allocate(self, block_count, state_count):
        self.model = FakeRunner(block_count)

    def run(self, batch):
        logits, counts = self.model.run(batch).values, np.diff(batch.row_starts)
        decodes = np.repeat(counts == 1, counts)
        logits[[self._wrong(batch.positions[row], decodes[row]) for row in batch.logit_rows]] = self._value
        return HostLogits(logits)


class DecodesWithoutStoring(Spoiled):
    def run(self, batch):
        if batch.row_starts[1] == 1:  # it finds whatever its slot held
            slot = self.model.caches[0][
                batch.block_tables[0][batch.positions[0] // 16], batch.positions[0] % 16
            ]
            batch = replace(batch, token_ids=np.append(slot, batch.token_ids[1:]))
        return super().run(batch)


def passes(runner, is_unstable):
    text = Expected(TOKENS, LOGITS, 0.25, 0, is_unstable), None
    try:
        Comparison(text, text).check(runner)
    except UnsupportedError:
        return False
    return True


@pytest.mark.parametrize(
    ("runner", "as_dense", "as_mixture"),
    [
        pytest.param(Spoiled(lambda *_: False), True, True, id="right"),
        pytest.param(Spoiled(lambda p, _: p % 7 == 0), False, True, id="a row in seven flips"),
        pytest.param(Spoiled(lambda p, _: p in (299, 298)), False, True, id="the decode row flips"),
        pytest.param(Spoiled(lambda p, _: p % 3 == 0), False, False, id="a row in three"),
        pytest.param(Spoiled(lambda _, decodes: decodes), False, False, id="every decode row"),
        pytest.param(Spoiled(lambda p, _: p >= 256), False, False, id="a late segment"),
        pytest.param(Spoiled(lambda p, _: p == 5, np.nan), False, False, id="one NaN"),
        pytest.param(DecodesWithoutStoring(lambda *_: False), False, False, id="decode stores nothing"),
    ],
)
def test_which_faults_pass(runner, as_dense, as_mixture):
    assert (passes(runner, False), passes(runner, True)) == (as_dense, as_mixture)


@pytest.mark.parametrize(("wrong", "kept"), [({10}, True), (range(12), False)], ids=["one flip", "every row"])
def test_one_routing_flip_keeps_the_graphs_and_a_wrong_graph_loses_them(
    quick_starts, tmp_path, monkeypatch, wrong, kept
):
    saved(random_family_model("qwen3_moe", num_hidden_layers=1, hidden_size=64), tmp_path)
    replay, spoiled = StepGraphs.replay, []

    def flipping(graphs, bucket, batch):
        logits = replay(graphs, bucket, batch)
        if bucket.tokens == 1 and batch.positions[0] in wrong:
            spoiled.append(batch)
            graphs._sampler.draw(-logits, logits.new_zeros(1, 6).double())
            return -logits
        return logits

    monkeypatch.setattr(StepGraphs, "replay", flipping)
    with backend_for(tmp_path, "--max-running", 2, "--max-context", 12) as backend:
        assert backend.reason.startswith(GRAPHS) == kept, backend.reason
    assert spoiled
