"""The search for int4's scales, beside plain rounding."""

import pytest
import torch

from tokenwire_server.models.weights import int4


def plainly_rounded(weight):
    blocks = weight.view(-1, 32)
    low, high = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
    scale = (high - low) / 15
    return (((blocks - low) / scale).round() * scale + low).view_as(weight)


@pytest.mark.parametrize("power", [1, 2])  # 2 has heavy tails
def test_the_search_errs_less_than_plain_rounding(power):
    noise = torch.randn(300, 704, generator=torch.Generator().manual_seed(0))
    weight = noise * noise.abs() ** (power - 1)
    searched, plain = (
        (each - weight).square().mean() for each in (int4.quantize(weight).dense(), plainly_rounded(weight))
    )
    assert searched < 0.95 * plain


def test_importance_lessens_the_error_of_a_layers_outputs():
    generator = torch.Generator().manual_seed(0)
    weight, sizes = torch.randn(300, 704, generator=generator), torch.ones(704)
    sizes[::50], sizes[1::50] = 30, 0
    inputs = torch.randn(100, 704, generator=generator) * sizes
    weighted, alike = (
        (inputs @ (int4.quantize(weight, importance).dense() - weight).T).square().mean()
        for importance in (sizes.square(), None)
    )
    assert weighted < 0.2 * alike


@pytest.mark.parametrize("width", [704, 40])
def test_a_rows_bits_depend_on_no_other_row(width):
    generator = torch.Generator().manual_seed(0)
    weight, importance = torch.randn(401, width, generator=generator), torch.rand(width, generator=generator)
    apart = torch.cat([int4.quantize(rows, importance).dense() for rows in weight.split(37)])
    assert torch.equal(int4.quantize(weight, importance).dense(), apart)


@pytest.mark.parametrize("importance", [None, torch.zeros(64), torch.full([64], 1e38)])
def test_blocks_of_one_value_one_sign_or_extreme_size(importance):
    ramp = torch.linspace(0.5, 1, 64)
    weight = torch.stack(
        [0 * ramp, ramp**0, -(ramp**0), ramp, -ramp, 1e-20 * (ramp - 0.7), 1e15 * (ramp - 0.7)]
    )
    errors = (int4.quantize(weight, importance).dense() - weight).abs()
    assert (errors <= weight.abs().amax(1, keepdim=True) / 14).all()


def test_nan_is_not_rounded_away():
    weight = torch.ones(2, 64)
    weight[1, 5] = torch.nan
    assert int4.quantize(weight).dense().isnan().any(dim=1).tolist() == [False, True]
