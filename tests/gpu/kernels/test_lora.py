"""The mixed-adapter kernels against plain torch."""

import pytest
import torch

from tests.support.devices import DEVICE, REAL_GPU
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.context import KernelContext
from tokenwire_server.runners.torch.kernels.linear import lora

TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-2, **({torch.bfloat16: 6e-2} if REAL_GPU else {})}
LAYERS = {"other": 0, "layer": 1}
EXPERTS, TOP_K, INPUTS, OUTPUTS = 5, 2, 150, 70


def adapter(inputs, outputs, rank, path="layer", gain=False, shift=False):
    down, up = torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / rank**0.5
    extras = (torch.rand(outputs) if wanted else None for wanted in (gain, shift))
    return PlacedAdapter({path: LowRank(down, up, *extras).to(DEVICE)})


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("is_head", [False, True], ids=["body", "head"])
@pytest.mark.parametrize("shape", [(64, 32), (2100, 303)], ids=str)
def test_each_row_gets_its_own_adapter(shape, is_head, dtype):
    torch.manual_seed(0)
    shared = adapter(*shape, rank=16)
    spans = [
        (1, 1, adapter(*shape, rank=1)),
        (3, 2, None),
        (19, 0, shared),
        (18, 17, shared),
        (2, 1, adapter(*shape, rank=4, path="other")),
        (1, 0, adapter(*shape, rank=4, shift=True)),
        (5, 5, adapter(*shape, rank=40, gain=True, shift=True)),
    ]
    batch = Batch.of([Span([0] * rows, 0, [0, 1], wanted, weights) for rows, wanted, weights in spans])
    rows = len(batch.logit_rows if is_head else batch.token_ids)
    x, before = (torch.randn(1, rows, width).to(DEVICE, dtype) for width in shape)
    expected, actual = before.clone(), before.clone()
    ForwardContext(batch).adapt({"layer": expected}, x, is_head)
    KernelContext(batch, LAYERS).adapt({"layer": actual}, x, is_head)
    assert (expected - before).abs().max() > 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCES[dtype])
    untouched = (expected == before).all(dim=-1)
    assert untouched.any()
    assert torch.equal(actual[untouched], before[untouched])


@pytest.mark.parametrize("programs", [3, 16])
def test_padding_tiles_get_no_programs_and_few_programs_do_all_the_work(monkeypatch, programs):
    grids, launch = [], launching.launch
    monkeypatch.setattr(lora, "_PROGRAMS", programs)
    monkeypatch.setattr(launching, "launch", lambda *a, **k: (grids.append(a[1]), launch(*a, **k)))
    spans = [Span([0] * rows, 0, [0, 1], 0, adapter(300, 530, rank=4)) for rows in (20, 1)]
    batch, device = Batch.of(spans), torch.device(DEVICE)
    tiles = torch.zeros(64, 3, dtype=torch.long)
    tiles[:3] = torch.from_numpy(KernelContext(batch, LAYERS).adapter_tiles(False, device))
    x, actual = torch.randn(21, 300).to(device), torch.randn(21, 600).to(device)
    expected = actual.clone()
    ForwardContext(batch).adapt({"layer": expected[:, 50:580]}, x)
    lora.apply(x, {LAYERS["layer"]: actual[:, 50:580]}, tiles.to(device), 4, None)
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCES[torch.float32])
    assert grids == [(programs, 1, 1)] * 2


def test_joined_layers_share_two_launches_and_get_the_bits_that_they_get_apart(monkeypatch):
    """The second adapter leaves the middle layer alone."""
    torch.manual_seed(0)
    widths, names, launch = {"q": 300, "k": 40, "v": 24}, [], launching.launch
    adapters = [
        PlacedAdapter({path: adapter(200, widths[path], rank).updates["layer"] for path in paths})
        for rank, paths in ((20, "qkv"), (3, "qv"))
    ]
    batch = Batch.of([Span([0] * rows, 0, [0, 1], 0, a) for rows, a in zip((18, 1), adapters, strict=True)])
    x, before = (torch.randn(19, width).to(DEVICE) for width in (200, sum(widths.values())))

    def adapted(context, *groups):
        result = before.clone()
        outputs = dict(zip(widths, result.split(list(widths.values()), dim=1), strict=True))
        for paths in groups:
            context.adapt({path: outputs[path] for path in paths}, x)
        return result

    apart = adapted(kernels := KernelContext(batch, {"v": 0, "q": 1, "k": 2}), *"qkv")
    plain = adapted(ForwardContext(batch), "qkv")
    torch.testing.assert_close(apart, plain, rtol=0, atol=TOLERANCES[torch.float32])
    monkeypatch.setattr(launching, "launch", lambda *a, **k: (names.append(a[0].__name__), launch(*a, **k)))
    assert torch.equal(adapted(kernels, "qkv"), apart)
    assert names == ["_shrink", "_expand"]


def test_a_layer_that_sees_other_rows_than_the_batchs_is_refused():
    batch = Batch.of([Span([0] * 3, 0, [0], 1, adapter(16, 16, rank=2))])
    x = torch.zeros(1, 2, 16, device=DEVICE)
    with pytest.raises(UnsupportedError, match="one row for each token"):
        KernelContext(batch, LAYERS).adapt({"layer": x.clone()}, x)


def stacked_adapter(rank, path="layer"):
    down, up = torch.randn(EXPERTS, rank, INPUTS) / INPUTS**0.5, torch.randn(EXPERTS, OUTPUTS, rank)
    return PlacedAdapter({path: LowRank(down, up / rank**0.5).to(DEVICE)})


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_each_row_gets_its_own_adapters_expert(dtype):
    torch.manual_seed(0)
    adapters = [stacked_adapter(1), None, stacked_adapter(20), stacked_adapter(4, "other")]
    spans = zip((1, 2, 18, 1), adapters, strict=True)
    batch = Batch.of([Span([0] * rows, 0, [0, 1], 0, weights) for rows, weights in spans])
    experts = torch.randint(EXPERTS, (TOP_K, len(batch.token_ids))).to(DEVICE)
    x, before = (torch.randn(*experts.shape, width).to(DEVICE, dtype) for width in (INPUTS, OUTPUTS))
    expected, actual = before.clone(), before.clone()
    ForwardContext(batch).adapt({"layer": expected}, x, experts=experts)
    KernelContext(batch, LAYERS).adapt({"layer": actual}, x, experts=experts)
    assert (expected - before).abs().max() > 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCES[dtype])
    assert torch.equal(actual[:, [1, 2, 21]], before[:, [1, 2, 21]])
