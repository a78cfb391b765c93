"""FP8 weights in the product kernel and in the experts', against their dequantized values."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear

from tests.support.devices import DEVICE, REAL_GPU
from tests.support.models.fp8 import quantized
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.weights import fp8, moved
from tokenwire_server.runners.torch.decoder.linear import PlainProduct, joined
from tokenwire_server.runners.torch.kernels import launching, self_test
from tokenwire_server.runners.torch.kernels.linear import tested
from tokenwire_server.runners.torch.kernels.linear.experts import grouped_linear
from tokenwire_server.runners.torch.kernels.linear.fp8 import plain_rounded, round_inputs
from tokenwire_server.runners.torch.kernels.linear.product import HOPPER_TILINGS, Product
from tokenwire_server.runners.torch.operations import Routing

pytestmark = pytest.mark.usefixtures("tensor_cores")

OUTPUTS = 70
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
# The inputs, and the tile that shares a scale.
SHAPES = {"two splits": (1152, (32, 128)), "a short last block": (176, (16, 32)), "whole rows": (208, None)}


def weight_of(inputs, tile, rounds_inputs=False):
    codes, scales, _ = quantized((2 * torch.rand(OUTPUTS, inputs) - 1) / inputs**0.5, tile or (1, inputs))
    saved = {"weight": codes, "weight_scale": scales}
    return moved(fp8.Scheme(tile, rounds_inputs).read(saved, codes.shape), DEVICE)


def check_each_tiling(weight, dtype, rounded_inputs):
    bias = torch.rand(OUTPUTS).to(DEVICE, dtype)
    product = Product(weight, bias, dtype)
    assert product.rounded_inputs == rounded_inputs
    x = torch.randn(5, product.shape[1]).to(DEVICE, dtype)
    seen = plain_rounded(x, rounded_inputs) if rounded_inputs else x.float()
    alone = torch.cat([product(row[None]) for row in x])
    expected = linear(seen, weight.dense(), bias.float())
    torch.testing.assert_close(alone.float(), expected, rtol=0, atol=TOLERANCES[dtype])
    for tiling in {*product.tilings.values(), *(() if REAL_GPU else HOPPER_TILINGS.values())}:
        rows = torch.arange(tiling.rows + 2) % len(x)
        assert torch.equal(product.run(tiling, x[rows]), alone[rows]), tiling


@pytest.mark.parametrize(("shape", "dtype"), [*zip(SHAPES, TOLERANCES, strict=True)], ids=str)
def test_widened_weights_give_a_row_its_product_and_the_same_bits_in_any_tiling(shape, dtype):
    torch.manual_seed(0)
    check_each_tiling(weight_of(*SHAPES[shape]), dtype, 0)


@pytest.mark.parametrize(("shape", "group"), [*zip(SHAPES, (128, 32, 128), strict=True)])
def test_so_do_fp8_tensor_cores(shape, group, fp8_card):
    torch.manual_seed(0)
    check_each_tiling(weight_of(*SHAPES[shape], rounds_inputs=True), torch.float16, group)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_every_code_is_widened_exactly(dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(8, 32)
    codes[codes % 128 == 127] = 0
    weight = fp8.Fp8(codes, torch.ones(8, 1, device=DEVICE), 32, rounds_inputs=False)
    actual = Product(weight, None, dtype)(torch.eye(32, device=DEVICE, dtype=dtype)).T
    assert torch.equal(actual, codes.view(torch.float8_e4m3fn).to(dtype))


def test_only_a_16_bit_model_that_asks_for_it_rounds_its_inputs(fp8_card):
    weight = weight_of(128, None, rounds_inputs=True)
    assert Product(weight, None, torch.bfloat16).rounded_inputs
    assert not Product(weight, None, torch.float32).rounded_inputs
    assert not Product(replace(weight, rounds_inputs=False), None, torch.bfloat16).rounded_inputs


def test_an_outlier_coarsens_only_its_own_group_of_its_own_row(fp8_card):
    torch.manual_seed(0)
    x = torch.randn(3, 256).to(DEVICE, torch.bfloat16)
    x[2] = 0
    before = round_inputs(x, 128)[0].view(torch.uint8)
    x[1, 200] = 1e30
    changed = round_inputs(x, 128)[0].view(torch.uint8) != before
    assert changed.view(6, 128).any(dim=1).tolist() == [False, False, False, True, False, False]
    assert not before[2].any()


def test_joined_layers_give_the_bits_that_they_give_apart(fp8_card):
    weights = [weight_of(256, (32, 128), rounds_inputs=True) for _ in range(2)]
    x = torch.randn(2, 256).to(DEVICE, torch.float16)
    *apart, together = (Product(weight, None, x.dtype)(x) for weight in (*weights, joined(weights)))
    assert torch.equal(together, torch.cat(apart, dim=1))


def stack_of(experts, inputs, tile):
    return fp8.stacked([weight_of(inputs, tile) for _ in range(experts)], (experts, OUTPUTS, inputs))


@pytest.mark.parametrize(
    ("tile", "dtype"), [*zip([(16, 32), (32, 128), None], TOLERANCES, strict=True)], ids=str
)
def test_each_row_gets_its_own_expert(tile, dtype):
    torch.manual_seed(0)
    stack, experts = stack_of(4, 176, tile), torch.tensor([3, 0, 0, 1] * 17, device=DEVICE)
    x = torch.randn(len(experts), 176).to(DEVICE, dtype)
    expected = torch.einsum("roi,ri->ro", stack.dense()[experts], x.float())
    actual = grouped_linear(x, stack, Routing.of(experts, 4))
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("kernel", ["_round_inputs", "_product", "_grouped_linear"])
def test_the_self_test_finds_a_kernel_that_takes_wrong_scales(kernel, fp8_card, monkeypatch):
    def run_self_tests():
        tested.TestedProducts(torch.float16, True, PlainProduct)(weight_of(256, (32, 128), True), None)
        self_test._check_experts(stack_of(2, 256, (32, 128)), torch.float16)

    def launch_wrongly(launched, grid, *arguments, **constants):
        if launched.__name__ == "_round_inputs" == kernel:
            arguments = (1.1 * arguments[0], *arguments[1:])
        elif launched.__name__ == kernel:
            constants["BLOCK"] *= 2
        launch(launched, grid, *arguments, **constants)

    run_self_tests()
    launch = launching.launch
    monkeypatch.setattr(launching, "launch", launch_wrongly)
    with pytest.raises(UnsupportedError, match="kernels differ from plain torch"):
        run_self_tests()
