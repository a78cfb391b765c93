"""The product kernel and its PTX against dequantized weights, repacking, and the kernel's self-test."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear

from tests.support.devices import DEVICE, REAL_GPU
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.weights import bnb, dense, int4
from tokenwire_server.runners.torch.decoder.linear import PlainProduct, joined
from tokenwire_server.runners.torch.kernels.linear import four_bit, tested
from tokenwire_server.runners.torch.kernels.linear.product import HOPPER_TILINGS, TILINGS, Product

pytestmark = pytest.mark.usefixtures("tensor_cores")

OUTPUTS = 70
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
HALVES = [torch.float16, torch.bfloat16]


def floats(inputs):
    return ((2 * torch.rand(OUTPUTS, inputs) - 1) / inputs**0.5).to(DEVICE)


def bnb_weight(inputs, **options):
    quantize = bnb.bitsandbytes().functional.quantize_4bit
    return bnb.from_four_bit(*quantize(floats(inputs), **{"quant_type": "nf4"} | options))


def int4_weight(inputs, block=None, ordered=False):
    weight = int4.quantize(floats(inputs))
    if block:
        blocks = inputs // block
        weight = replace(weight, scales=weight.scales[:, :blocks], zeros=weight.zeros[:, :blocks].byte())
    return replace(weight, order=torch.randperm(inputs).to(DEVICE) if ordered else None)


# Each with the inputs that are repacked together in 16 bits.
WEIGHTS = {
    "nf4, in two splits": (lambda: bnb_weight(1152, compress_statistics=True), 128),
    "nf4, of no whole tiles": (lambda: bnb_weight(320), 64),
    "nf4, blocks across rows": (lambda: bnb_weight(80), 0),
    "fp4 in bfloat16 storage": (lambda: bnb_weight(128, quant_type="fp4", quant_storage=torch.bfloat16), 128),
    "int4": (lambda: int4_weight(256), 128),
    "int4, blocks of 8": (lambda: int4_weight(72), 0),
    "int4, blocks of 128, act-order": (lambda: int4_weight(384, 128, ordered=True), 128),
    "int4, a block a row": (lambda: int4_weight(288, 288), 32),
    "int8, in two splits": (lambda: bnb.to_int8(floats(1040)), 0),
}


def made(name):
    torch.manual_seed(0)
    return WEIGHTS[name][0]()


# The interpreter casts integers to bfloat16 wrongly.
CASES = [(n, t) for n in WEIGHTS for t in TOLERANCES if REAL_GPU or not ("int8" in n and t == torch.bfloat16)]


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_each_tiling_equals_the_dequantized_weights(name, dtype):
    weight, bias = made(name), torch.rand(OUTPUTS).to(DEVICE, dtype)
    product = Product(weight, bias, dtype)
    assert product._group == (0 if dtype == torch.float32 else WEIGHTS[name][1])
    for tiling in product.tilings.values():
        x = torch.randn(1, tiling.rows + 3, product.shape[1]).to(DEVICE, dtype)
        expected = linear(x.float(), dense(weight), bias.float())
        torch.testing.assert_close(product.run(tiling, x).float(), expected, rtol=0, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", ["nf4, of no whole tiles", "fp4 in bfloat16 storage", "int4"])
def test_the_ptx_gives_each_weight_as_its_value_times_its_scale_in_16_bits(name, dtype):
    saved = made(name)
    values = dense(replace(saved, scales=torch.ones_like(saved.scales)), dtype)
    expected = values * saved.scales.to(dtype).repeat_interleave(four_bit.block_of(saved), dim=1)
    actual = Product(saved, None, dtype)(torch.eye(values.shape[1], device=DEVICE, dtype=dtype)).T
    assert torch.equal(actual, expected)
    # Three roundings, each of half a unit in the last place.
    torch.testing.assert_close(actual.float(), dense(saved), rtol=1.5 * torch.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize("kind", ["nf4", "int4", "dense"])
def test_a_row_has_the_same_bits_in_any_tiling_and_place(kind):
    """The outputs cancel, so that a difference in float32 shows in float16."""
    torch.manual_seed(0)
    dtype, half = torch.float16, 1024
    if kind == "dense":
        weight = torch.randn(OUTPUTS, half).to(DEVICE, dtype).repeat(1, 2)
    else:
        saved = (bnb_weight if kind == "nf4" else int4_weight)(half)
        parts = vars(saved).keys() & {"codes", "scales", "zeros"}
        weight = replace(saved, **{part: getattr(saved, part).repeat(1, 2) for part in parts})
    x = 100 * torch.randn(5, half).to(DEVICE, dtype)
    x, product = torch.cat([x, -x], dim=1), Product(weight, None, dtype, programs=8)
    product_in_one_split = Product(weight, None, dtype, programs=1)
    alone = torch.cat([product(row[None]) for row in x])
    assert product.splits == 4
    assert not torch.equal(product_in_one_split(x), alone)
    for tiling in {*product.tilings.values(), *(() if REAL_GPU else HOPPER_TILINGS.values())}:
        rows = torch.arange(tiling.rows + 2) % len(x)
        assert torch.equal(product.run(tiling, x[rows]), alone[rows]), tiling


def test_the_rule_takes_a_tiling_by_the_rows_alone():
    product = Product(torch.empty(6144, 4096, device="meta"), None, torch.float32)
    assert [product.tiling_for(rows).rows for rows in (1, 16, 17, 32, 33, 256)] == [16, 16, 32, 32, 64, 64]
    assert [product.tiling_for(rows).spread for rows in (256, 257)] == [True, False]
    assert product.tilings is TILINGS
    assert product.splits == 4


@pytest.mark.parametrize("name", [name for name, (_, group) in WEIGHTS.items() if group])
def test_repacking_leaves_its_source_alone_and_can_be_read_back(name, monkeypatch):
    monkeypatch.setattr(four_bit, "_SLICE_BYTES", 4000)
    weight = made(name)
    before, repacked = weight.codes.clone(), four_bit.FourBit.of(weight, torch.float16)
    assert torch.equal(weight.codes, before)
    assert not torch.equal(repacked.matrix.codes, before)
    assert torch.equal(repacked.saved().codes, before)
    torch.testing.assert_close(dense(repacked.saved()), dense(weight), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("make", [bnb_weight, int4_weight])
def test_joined_layers_give_the_bits_that_they_give_apart(make):
    weights, x = [make(128), make(128)], torch.randn(2, 128).to(DEVICE, torch.bfloat16)
    *apart, together = (Product(weight, None, x.dtype)(x) for weight in (*weights, joined(weights)))
    assert torch.equal(together, torch.cat(apart, dim=1))


def self_test(weight, dtype):
    tested.TestedProducts(dtype, True, PlainProduct)(weight, None)


def test_the_self_test_finds_codes_in_a_wrong_order(monkeypatch):
    shuffled = four_bit._shuffled
    monkeypatch.setattr(four_bit, "_shuffled", lambda *given: shuffled(*given[:2], lambda at: at.flip(0)))
    with pytest.raises(UnsupportedError, match="the product kernels differ"):
        self_test(bnb_weight(128), torch.float16)


def test_the_self_test_warns_of_a_tiling_that_is_right_but_for_the_last_bits(monkeypatch, caplog):
    self_test(bnb_weight(64), torch.float32)
    assert not caplog.text
    run = Product.run
    monkeypatch.setattr(Product, "run", lambda *given: run(*given) * (1 if given[1].spread else 1.00001))
    self_test(bnb_weight(64), torch.float32)
    assert caplog.text.count("gives a row other bits") == 1


def test_the_self_test_never_dequantizes_a_whole_matrix(monkeypatch):
    """A 70B model's gate and up would take 2 GB in float32, and several times that on the way."""
    heights, whole = [], bnb.Quantized.dense
    monkeypatch.setattr(tested, "_SLICE_ROWS", 32)
    monkeypatch.setattr(bnb.Quantized, "dense", lambda part: heights.append(len(part.codes)) or whole(part))
    self_test(bnb_weight(64), torch.float32)
    assert heights == [32, 32, OUTPUTS - 64]
