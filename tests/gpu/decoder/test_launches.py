"""How many launches a decode step takes at Llama 3.1 8B's depth. The model is narrow, which changes none."""

from functools import partial

import pytest
import torch

from tests.gpu.support import launches_of
from tests.support.devices import DEVICE
from tests.support.engines import backend_for
from tests.support.models.families import random_family_model
from tests.support.runners import plain_data
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.runners.torch.decoder import Decoder
from tokenwire_server.runners.torch.kernels.context import KernelContext
from tokenwire_server.runners.torch.kernels.linear import lora
from tokenwire_server.runners.torch.runner import TorchRunner

pytestmark = pytest.mark.usefixtures("quick_starts")

LAYERS = 32


def decode_step(adapter=None):
    return Batch.of([Span([5], 3, [block], 1, adapter) for block in range(2)])


@pytest.fixture(scope="module")
def runner():
    """Nothing here reads a value, so there is no self-test."""
    model = random_family_model("llama3", num_hidden_layers=LAYERS).to(DEVICE, torch.float16)
    runner = TorchRunner(Decoder(*plain_data(model), use_kernels=True))
    runner._new_context = partial(KernelContext, layer_numbers={p: n for n, p in enumerate(runner.layers())})
    runner.allocate(2)
    return runner


def test_a_layer_takes_ten(runner):
    counts = launches_of(runner, decode_step())
    assert counts["linear"] == 4 * LAYERS + 1
    assert counts.total() == 10 * LAYERS + 11, counts


@pytest.mark.parametrize(("endings", "products"), [(("q_proj", "v_proj"), 1), ("_proj", 4)])
def test_an_adapter_adds_two_launches_for_each_product_that_it_changes(runner, endings, products):
    layers = {path: layer for path, layer in runner.layers().items() if path.endswith(endings)}
    shapes = {path: layer.shape for path, layer in layers.items()}
    adapter = runner.prepare({p: LowRank(torch.ones(2, i), torch.ones(o, 2)) for p, (o, i) in shapes.items()})
    added = launches_of(runner, decode_step(adapter)) - launches_of(runner, decode_step())
    assert added == {"_shrink": products * LAYERS, "_expand": products * LAYERS}


@pytest.mark.parametrize(("may_load_more", "layers"), [(False, 3), (True, 15)])
def test_a_graph_launches_adapter_kernels_only_for_layers_that_may_have_an_adapter(
    fine_tunes, tmp_path, monkeypatch, may_load_more, layers
):
    """The adapter is on the head and on each of two layers' v_proj."""
    (keys := tmp_path / "admin").write_text("an-admin-key")
    tune, adapted, apply = fine_tunes["head"], [], lora.apply
    flags = [f"--adapter=a={tune.folder}", *["--admin-key-file", keys] * may_load_more]
    with backend_for(fine_tunes["llama"].folder, *flags, "--max-running", 2, "--max-context", 4) as backend:
        graphs, adapter = backend.backend.runner.graphs, backend.load(tune.folder, 2).weights
        assert graphs.run(Batch.of([Span([5], 0, [0], 1, adapter)])) is not None
        monkeypatch.setattr(lora, "apply", lambda *given: adapted.extend(given[1]) or apply(*given))
        graphs.add(graphs.buckets[:1], lambda: None)
    assert len(set(adapted)) == layers
