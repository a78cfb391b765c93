"""How many launches a decode step takes at Llama 3.1 8B's depth. The model is narrow, which changes none."""

from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.devices import DEVICE
from tests.support.engines import backend_for
from tests.support.models.families import random_family_model
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.models import gpu
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.linear import lora
from tokenwire_server.runners.torch.runner import TorchRunner

LAYERS = 32


def memory_of(values):
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if torch.is_tensor(leaf)}


class Launches(TorchDispatchMode):
    """Counts each Triton kernel, and each operator of torch that writes memory. Views and `empty` do not."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, result = operator.overloadpacket.__name__, operator(*args, **(kwargs or {}))
        if "empty" not in name and (operator._schema.is_mutable or memory_of(result) - memory_of(args)):
            self.counts[name] += 1
        return result


def launches_of(runner, adapter=None):
    """Of a step of two decoding sequences, without the copies of its tables to the device."""
    batch = Batch.of([Span([5], 3, [block], 1, adapter) for block in range(2)])
    launches, upload = Launches(), gpu.upload

    def uncounted_upload(*given):
        before = launches.counts.copy()
        tensor, launches.counts = upload(*given), before
        return tensor

    with pytest.MonkeyPatch.context() as patch, launches:
        patch.setattr(launching, "launch", lambda kernel, *_, **__: launches.counts.update([kernel.__name__]))
        patch.setattr(gpu, "upload", uncounted_upload)
        runner.run(batch)
    return launches.counts


@pytest.fixture(scope="module")
def runner():
    model = random_family_model("llama3", num_hidden_layers=LAYERS).to(DEVICE, torch.float16)
    runner = TorchRunner(model, AdapterHooks(model))
    runner.allocate(2)
    runner.use_kernels(4)
    return runner


@pytest.fixture
def patched(runner):
    with ExitStack() as undo:
        for patch in runner.patches():
            patch.install(undo)
        yield runner


def test_the_stock_layers_take_over_800(runner):
    counts = launches_of(runner)
    assert counts["linear"] == 7 * LAYERS + 1
    assert 800 < counts.total() < 900, counts


def test_the_fused_layers_take_at_most_400(patched):
    counts = launches_of(patched)
    assert counts["linear"] == 4 * LAYERS + 1
    assert counts.total() <= 400, counts


@pytest.mark.parametrize(("endings", "products"), [(("q_proj", "v_proj"), 1), ("_proj", 4)])
def test_an_adapter_adds_two_launches_for_each_product_that_it_changes(patched, endings, products):
    layers = {path: layer for path, layer in patched.layers().items() if path.endswith(endings)}
    shapes = {path: layer.shape for path, layer in layers.items()}
    adapter = patched.prepare(
        {p: LowRank(torch.ones(2, i), torch.ones(o, 2)) for p, (o, i) in shapes.items()}
    )
    added = launches_of(patched, adapter) - launches_of(patched)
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
        monkeypatch.setattr(lora, "apply", lambda *given: adapted.append(given[3]) or apply(*given))
        graphs.add(graphs.buckets[:1], lambda: None)
    assert len(set(adapted)) == layers
