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


def test_blocks_of_one_value_one_sign_or_extreme_size():
    ramp = torch.linspace(0.5, 1, 64)
    weight = torch.stack(
        [0 * ramp, ramp**0, -(ramp**0), ramp, -ramp, 1e-20 * (ramp - 0.7), 1e15 * (ramp - 0.7)]
    )
    errors = (int4.quantize(weight).dense() - weight).abs()
    assert (errors <= weight.abs().amax(1, keepdim=True) / 14).all()


def test_nan_is_not_rounded_away():
    weight = torch.ones(2, 64)
    weight[1, 5] = torch.nan
    assert int4.quantize(weight).dense().isnan().any(dim=1).tolist() == [False, True]
