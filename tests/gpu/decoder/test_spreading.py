"""A model whose layers are on two devices.

Without two cards, the second is torch's meta device. It computes nothing, but refuses to mix with the first.
"""

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from tests.support.devices import DEVICE
from tests.support.models.checkpoints import random_model
from tests.support.runners import paged_logits, random_sequences, stock_logits, worst_error
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.models import gpu
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.runners.torch.graph_inputs import Bucket
from tokenwire_server.runners.torch.kernels import launching, self_test
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.gpu import memory

TWO_CARDS = torch.cuda.device_count() > 1
FIRST, SECOND = torch.device(DEVICE), torch.device("cuda:1" if TWO_CARDS else "meta")
SEQUENCES = random_sequences([40, 17, 1])


@pytest.fixture
def runner(monkeypatch):
    model = random_model("llama", num_hidden_layers=3).to(FIRST)
    for module in (*model.model.layers[1:], model.model.norm, model.lm_head):
        add_hook_to_module(module.to(SECOND), AlignDevicesHook(SECOND))  # as `device_map` does
    if not TWO_CARDS:  # these compare values
        monkeypatch.setattr(f"{TorchRunner.__module__}.fuse_norms", lambda model: None)
        monkeypatch.setattr(self_test, "self_test", lambda *_: None)
    return TorchRunner(model, AdapterHooks(model))


@pytest.mark.parametrize("kernels", [False, True], ids=["plain", "kernels"])
def test_each_layer_finds_all_that_it_needs_on_its_own_device(runner, monkeypatch, kernels):
    launch, launched_on = launching.launch, set()

    def checked_launch(kernel, grid, *arguments, **constants):
        (device,) = {argument.device for argument in arguments if torch.is_tensor(argument)}
        launched_on.add(device)
        if device.type != "meta":
            launch(kernel, grid, *arguments, **constants)

    monkeypatch.setattr(launching, "launch", checked_launch)
    if kernels:
        runner.use_kernels(32)
    runner.allocate(8)
    assert [keys.device for keys, _ in runner._cache.layers] == [FIRST, SECOND, SECOND]
    shapes = {path: layer.shape for path, layer in runner.layers().items()}
    adapter = runner.prepare(
        {p: LowRank(torch.ones(2, i), torch.zeros(o, 2)) for p, (o, i) in shapes.items()}
    )
    with torch.inference_mode():
        logits = runner._logits(Batch.of([Span([5, 6], 0, [0], 1, adapter), Span([7], 0, [1], 1)]))
    assert (logits.device, logits.shape) == (SECOND, (2, 260))
    assert launched_on == ({FIRST, SECOND} if kernels else set())
    if TWO_CARDS:
        expected = stock_logits(random_model("llama", num_hidden_layers=3), SEQUENCES)
        assert worst_error(paged_logits(runner, SEQUENCES, 1), expected) < 2e-4


@pytest.mark.parametrize(("free", "blocks"), [((10, 100), 10), ((100, 10), 5)])
def test_the_tightest_card_sets_the_cache(runner, monkeypatch, free, blocks):
    layer_bytes = runner.cache_spec.block_bytes // 3
    monkeypatch.setattr(gpu, "free_bytes", lambda device: layer_bytes * free[device == SECOND])
    assert memory._free_blocks(runner) == blocks


def test_graphs_are_left_out(runner):
    with pytest.raises(UnsupportedError, match="spread over several devices"):
        runner.new_graphs(Bucket(4, 4), 64, [None])
