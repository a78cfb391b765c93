"""The product kernel and its PTX against dequantized weights, repacking and its undoing, and 4-bit models."""

import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import linear

from tests.gpu.test_engine import AT_FULL_SPEED
from tests.support.devices import DEVICE, REAL_GPU
from tests.support.engines import backend_for
from tests.support.models.int4 import save_4_bit
from tests.support.models.reference import Reference
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.weights.bnb import bitsandbytes
from tokenwire_server.hf.quantized.bnb_layers import compute_in_model_dtype
from tokenwire_server.hf.quantized.bnb_layers import dense_weight
from tokenwire_server.models.weights import int4
from tokenwire_server.runners.torch.kernels.linear import four_bit as layout
from tokenwire_server.runners.torch.kernels.linear.product import HOPPER_TILINGS, TILINGS, Product
from tokenwire_server.runners.torch.patches import four_bit, products, projections

pytestmark = pytest.mark.usefixtures("tensor_cores")

SMALL = ("--max-running", 1, "--max-context", 20)
OUTPUTS = 70
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
HALVES = [torch.float16, torch.bfloat16]


def bnb_layer(inputs, dtype=torch.float32, **options):
    layer = bitsandbytes().nn.Linear4bit(inputs, OUTPUTS, **{"quant_type": "nf4"} | options).to(DEVICE)
    compute_in_model_dtype(layer)
    layer.bias.data = layer.bias.data.to(dtype)
    return layer.eval().requires_grad_(False)


def int4_layer(inputs, dtype, block=None, ordered=False):
    layer = torch.nn.Linear(inputs, OUTPUTS, device=DEVICE, dtype=dtype).requires_grad_(False)
    packed = int4.quantize(layer.weight)
    if block:
        blocks = inputs // block
        packed = replace(packed, scales=packed.scales[:, :blocks], zeros=packed.zeros[:, :blocks].byte())
    packed = replace(packed, order=torch.randperm(inputs).to(DEVICE) if ordered else None)
    layer.weight = int4.Int4Weight(packed, dtype).as_parameter()
    return layer


# Each with the inputs that are repacked together in 16 bits.
LAYERS = {
    "nf4, in two splits": (lambda dtype: bnb_layer(1152, dtype), 128),
    "nf4, of no whole tiles": (lambda dtype: bnb_layer(320, dtype), 64),
    "nf4, blocks across rows": (lambda dtype: bnb_layer(80, dtype, compress_statistics=False), 0),
    "fp4 in bfloat16 storage": (
        lambda dtype: bnb_layer(128, dtype, quant_type="fp4", quant_storage=torch.bfloat16),
        128,
    ),
    "int4": (lambda dtype: int4_layer(256, dtype), 128),
    "int4, blocks of 8": (lambda dtype: int4_layer(72, dtype), 0),
    "int4, blocks of 128, act-order": (lambda dtype: int4_layer(384, dtype, 128, ordered=True), 128),
    "int4, a block a row": (lambda dtype: int4_layer(288, dtype, 288), 32),
}


def made(name, dtype):
    torch.manual_seed(0)
    return LAYERS[name][0](dtype)


def product_of(module, dtype, bias=None):
    return Product(layout.repack(four_bit.saved_weight(module), dtype), bias)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_each_tiling_equals_the_dequantized_weights(name, dtype):
    module = made(name, dtype)
    weight, product = dense_weight(module), product_of(module, dtype, module.bias)
    assert product.weight.group == (0 if dtype == torch.float32 else LAYERS[name][1])
    for tiling in product.tilings.values():
        x = torch.randn(1, tiling.rows + 3, module.in_features).to(DEVICE, dtype)
        expected = linear(x.float().cpu(), weight, module.bias.float().cpu())
        actual = product.run(tiling, x).float().cpu()
        torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", ["nf4, of no whole tiles", "fp4 in bfloat16 storage", "int4"])
def test_the_ptx_gives_each_weight_as_its_value_times_its_scale_in_16_bits(name, dtype):
    module = made(name, dtype)
    saved, exact = four_bit.saved_weight(module), dense_weight(module)
    if saved.values is None:
        values = int4.Int4(saved.codes, torch.ones_like(saved.scales), saved.zeros).dense()
    else:
        values = saved.values[torch.stack([saved.bytes >> 4, saved.bytes & 15], dim=-1).flatten(1).int()]
    expected = values.to(dtype) * saved.scales.to(dtype).repeat_interleave(saved.block, dim=1)
    actual = product_of(module, dtype)(torch.eye(module.in_features, device=DEVICE, dtype=dtype)).T
    assert torch.equal(actual, expected)
    # Three roundings, each of half a unit in the last place.
    torch.testing.assert_close(actual.float().cpu(), exact, rtol=1.5 * torch.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize("kind", ["nf4", "int4", "dense"])
def test_a_row_has_the_same_bits_in_any_tiling_and_place(kind):
    """The outputs cancel, so that a difference in float32 shows in float16."""
    torch.manual_seed(0)
    dtype, half = torch.float16, 1024
    if kind == "dense":
        weight = torch.randn(OUTPUTS, half).to(DEVICE, dtype).repeat(1, 2)
    else:
        saved = four_bit.saved_weight((bnb_layer if kind == "nf4" else int4_layer)(half, dtype))
        zeros = None if saved.zeros is None else saved.zeros.repeat(1, 2)
        twice = replace(saved, codes=saved.bytes.repeat(1, 2), scales=saved.scales.repeat(1, 2), zeros=zeros)
        weight = layout.repack(twice, dtype)
    x = 100 * torch.randn(5, half).to(DEVICE, dtype)
    x, product = torch.cat([x, -x], dim=1), Product(weight, None, programs=8)
    product_in_one_split = Product(weight, None, programs=1)
    alone = torch.cat([product(row[None]) for row in x])
    assert product.splits == 4
    assert not torch.equal(product_in_one_split(x), alone)
    for tiling in {*product.tilings.values(), *(() if REAL_GPU else HOPPER_TILINGS.values())}:
        rows = torch.arange(tiling.rows + 2) % len(x)
        assert torch.equal(product.run(tiling, x[rows]), alone[rows]), tiling


def test_the_rule_takes_a_tiling_by_the_rows_alone():
    product = Product(torch.empty(6144, 4096, device="meta"), None)
    assert [product.tiling_for(rows).rows for rows in (1, 16, 17, 32, 33, 256)] == [16, 16, 32, 32, 64, 64]
    assert [product.tiling_for(rows).spread for rows in (256, 257)] == [True, False]
    assert product.tilings is TILINGS
    assert product.splits == 4


@pytest.mark.parametrize("name", [name for name, (_, group) in LAYERS.items() if group])
def test_repacking_holds_no_second_copy_keeps_the_weights_readable_and_is_undone(name, monkeypatch):
    monkeypatch.setattr(layout, "_SLICE_BYTES", 4000)
    monkeypatch.setattr(products.ProductTests, "check", lambda *_: None)
    module = made(name, torch.float16)
    codes, weight = four_bit.saved_weight(module).bytes, dense_weight(module)
    before, x = codes.clone(), torch.randn(2, module.in_features).to(DEVICE, torch.float16)
    stock = module(x)
    with ExitStack() as undo:
        four_bit.install([module], torch.float16, undo)
        assert module.forward.weight.bytes.data_ptr() == codes.data_ptr()
        assert not torch.equal(codes, before)
        torch.testing.assert_close(dense_weight(module), weight, rtol=1e-6, atol=0)
    assert torch.equal(codes, before)
    assert torch.equal(module(x), stock)


def test_the_self_test_finds_codes_in_a_wrong_order_and_the_layer_is_left_as_it_was(monkeypatch):
    module, shuffled = bnb_layer(128, torch.float16), layout._shuffled
    monkeypatch.setattr(layout, "_shuffled", lambda weight, way: shuffled(weight, lambda s: way(s.flip(0))))
    weight = dense_weight(module)
    with pytest.raises(UnsupportedError, match="the 4-bit kernels differ"), ExitStack() as undo:
        four_bit.install([module], torch.float16, undo)
    assert torch.equal(dense_weight(module), weight)


def test_the_self_test_warns_of_a_tiling_that_is_right_but_for_the_last_bits(monkeypatch, caplog):
    with ExitStack() as undo:
        four_bit.install([bnb_layer(64)], torch.float32, undo)
        assert not caplog.text
        run = Product.run
        monkeypatch.setattr(Product, "run", lambda *given: run(*given) * (1 if given[1].spread else 1.00001))
        four_bit.install([bnb_layer(64)], torch.float32, undo)
    assert caplog.text.count("gives a row other bits") == 1


@pytest.mark.parametrize("make", [bnb_layer, int4_layer])
def test_joined_layers_free_their_own_codes_and_scales_and_can_still_be_undone(make, monkeypatch):
    monkeypatch.setattr(products.ProductTests, "check", lambda *_: None)
    modules = [make(128, torch.bfloat16) for _ in range(2)]
    weights, x = list(map(dense_weight, modules)), torch.randn(2, 128).to(DEVICE, torch.bfloat16)
    with ExitStack() as undo:
        four_bit.install(modules, torch.bfloat16, undo)
        apart, first = torch.cat([module(x) for module in modules], dim=1), modules[0].forward.weight
        old = [StorageWeakRef(part.untyped_storage()) for part in (first.codes, first.scales)]
        assert torch.equal(projections._joined(modules)(x), apart)
        assert [storage.expired() for storage in old] == [True, True]
    assert all(map(torch.equal, map(dense_weight, modules), weights))


def test_the_sweep_checks_and_times_each_kind_of_product():
    command = [sys.executable, "-m", "benchmarks.gpu.four_bit_sweep", "--device", DEVICE, "--tiny"]
    lines = subprocess.check_output(command, text=True).splitlines()
    times = {
        cells[1]: float(cells[2]) for line in lines if (cells := line.split(" | "))[0] == "| 8" and cells[3:]
    }
    assert all(times[kind] > 0 for kind in ("nf4", "int4", "dense", "LoRA", "cuBLAS", "bitsandbytes"))


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    dense = save_4_bit(folder, "gptq", act_order=True, num_hidden_layers=1)
    return folder, Reference(folder, dense).answer({"prompt": "Hi"})


def packed_layers(backend):
    return sum(isinstance(weight, int4.Int4Weight) for weight in backend.backend.runner._model.parameters())


def wrong_kernel(patch):
    right = Product.run

    def wrong(product, *given):
        return right(product, *given) * (1.01 if isinstance(product.weight, layout.FourBit) else 1)

    patch.setattr(Product, "run", wrong)


def test_int4_stays_packed_and_is_never_dequantized_in_a_step(gptq, monkeypatch):
    with backend_for(gptq[0], *SMALL) as backend:
        assert backend.reason.startswith(AT_FULL_SPEED), backend.reason
        assert "; no " not in backend.reason
        assert packed_layers(backend) == 7
        monkeypatch.delattr(int4.Int4, "dense")
        backend.check((gptq[1], None))


def test_int4_is_dequantized_once_if_its_kernel_is_wrong(gptq, monkeypatch):
    wrong_kernel(monkeypatch)
    with backend_for(gptq[0], *SMALL) as backend:
        assert backend.reason.startswith(AT_FULL_SPEED), backend.reason
        assert "no 4-bit kernel, because the 4-bit kernels differ from plain torch" in backend.reason
        assert packed_layers(backend) == 0
        backend.check((gptq[1], None))


def test_nf4_stays_with_bitsandbytes_if_the_kernel_is_wrong(checkpoints, monkeypatch):
    flags = (*SMALL, "--quantize", "nf4", "--cuda-graphs", "off", "--dtype", "float16")  # which is repacked
    with backend_for(checkpoints["llama"], *flags) as backend:
        assert "no 4-bit kernel" not in backend.reason
        on_the_kernel = backend.submit([5, 6], max_new_tokens=4)()
    wrong_kernel(monkeypatch)
    with backend_for(checkpoints["llama"], *flags) as backend:
        assert "no 4-bit kernel, because the 4-bit kernels differ from plain torch" in backend.reason
        assert "no fused layers" not in backend.reason
        assert backend.submit([5, 6], max_new_tokens=4)().token_ids == on_the_kernel.token_ids
