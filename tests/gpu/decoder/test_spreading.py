"""A model whose layers are on two devices.

Without two cards, the second is torch's meta device. It computes nothing, but refuses to mix with the first.
"""

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from tests.support.devices import DEVICE
from tests.support.models.checkpoints import random_model
from tests.support.models.families import random_family_model
from tests.support.runners import paged_logits, plain_data, random_sequences, worst_error
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.models import gpu
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.decoder import Decoder
from tokenwire_server.runners.torch.graph_inputs import Bucket
from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.linear.experts import grouped_linear
from tokenwire_server.runners.torch.kernels.self_test import SelfTest
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.gpu import memory

TWO_CARDS = torch.cuda.device_count() > 1
FIRST, SECOND = torch.device(DEVICE), torch.device("cuda:1" if TWO_CARDS else "meta")
SEQUENCES = [[20 + token for token in text] for text in random_sequences([40, 17, 1], 200)]


@pytest.fixture(autouse=True)
def _meta_as_a_card(monkeypatch):
    """Its tensors read as ones, and nothing that would look at their values runs."""
    to = torch.Tensor.to

    def moved(tensor, *given, **named):
        is_read = tensor.is_meta and given[:1] == (FIRST,)
        return torch.ones_like(tensor, device=FIRST) if is_read else to(tensor, *given, **named)

    if not TWO_CARDS:
        monkeypatch.setattr(torch.Tensor, "to", moved)
        monkeypatch.setattr(torch.Tensor, "item", lambda tensor: tensor.to(FIRST).flatten().tolist()[0])
        monkeypatch.setattr(SelfTest, "_once", lambda *_: None)
        monkeypatch.setattr(ForwardContext, "grouped_linear", lambda _, *given: grouped_linear(*given))


def spread(model, use_kernels=False):
    """The embedding and the first layer stay on the first device."""
    decoder = model.to(FIRST).get_decoder()
    for module in (*decoder.layers[1:], decoder.norm, model.lm_head):
        add_hook_to_module(module.to(SECOND), AlignDevicesHook(SECOND))  # as `device_map` does
    return TorchRunner(Decoder(*plain_data(model), use_kernels))


@pytest.fixture
def runner():
    return spread(random_model("llama", num_hidden_layers=3))


@pytest.mark.parametrize(
    ("name", "kernels", "caches"),
    [("llama3", False, 2), ("llama3", True, 2), ("gemma4_e", True, 2), ("qwen3_5_moe", True, 1)],
    ids=["plain", "kernels", "a cache that both devices read", "states and experts"],
)
def test_each_layer_finds_all_that_it_needs_on_its_own_device(monkeypatch, name, kernels, caches):
    launch, launched_on = launching.launch, set()

    def checked_launch(kernel, grid, *arguments, **constants):
        (device,) = {argument.device for argument in arguments if torch.is_tensor(argument)}
        launched_on.add(device)
        if TWO_CARDS:
            launch(kernel, grid, *arguments, **constants)

    monkeypatch.setattr(launching, "launch", checked_launch)
    model = random_family_model(name)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # untied, so that it can move
    expected = [model(input_ids=torch.tensor([text])).logits[0].detach().numpy() for text in SEQUENCES]
    runner = spread(model, kernels)
    if kernels:
        runner.use_kernels(4, None)
    runner.allocate(8, 8)
    assert [keys.device for keys, _ in runner._cache.layers.values()] == [FIRST, SECOND][-caches:]
    shapes = {path: layer.shape for path, layer in runner.layers().items() if not layer.experts}
    adapter = runner.prepare(
        {p: LowRank(torch.ones(2, i), torch.zeros(o, 2)) for p, (o, i) in shapes.items()}
    )
    with torch.inference_mode():
        logits = runner.forward(
            Batch.of([Span([5, 6], 0, [0], 1, adapter), Span([7], 0, [1], 1, state_slots=(2, 3))])
        )
    assert (logits.device, logits.shape) == (SECOND, (2, 260))
    assert launched_on == ({FIRST, SECOND} if kernels else set())
    if TWO_CARDS:
        assert worst_error(paged_logits(runner, SEQUENCES, 1), expected) < 2e-4


@pytest.mark.parametrize(("free", "blocks"), [((10, 100), 10), ((100, 10), 5)])
def test_the_tightest_card_sets_the_cache(runner, monkeypatch, free, blocks):
    layer_bytes = runner.cache_spec.block_bytes // 3
    monkeypatch.setattr(gpu, "free_bytes", lambda device: layer_bytes * free[device == SECOND])
    assert memory._free_blocks(runner) == blocks


def test_graphs_are_left_out(runner):
    with pytest.raises(UnsupportedError, match="spread over several devices"):
        runner.new_graphs(Bucket(4, 4), 64, [None])
