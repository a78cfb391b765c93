"""The kernels of a fused layer against plain torch: the residual and its norms, the activation, and rope."""

import pytest
import torch
from torch.nn.functional import gelu, silu
from transformers.models.glm4 import modeling_glm4
from transformers.models.phi3 import modeling_phi3

from tests.gpu.kernels.test_attention import step_for
from tests.gpu.support import TOLERANCES
from tests.support.devices import DEVICE
from tokenwire_server.models.spec import Activation, ClampedSwiglu
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.kernels.activation import activate
from tokenwire_server.runners.torch.kernels.context import KernelContext
from tokenwire_server.runners.torch.kernels.residual import add_and_norm
from tokenwire_server.runners.torch.kernels.self_test import widened
from tokenwire_server.runners.torch.operations import Residual, RmsNorm, Rotation

pytestmark = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def random_norm(size, wanted=True):
    return RmsNorm(1 + 0.3 * torch.randn(size).to(DEVICE), 0.1) if wanted else None


def normed(x, norm):
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.weight if norm else x


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize(("rows", "width"), [(35, 96), (2, 5376)])
@pytest.mark.parametrize(("before", "after"), [(False, True), (True, True), (True, False)])
def test_the_residual_and_its_norms(before, after, rows, width, dtype):
    torch.manual_seed(0)
    hidden, branch = torch.randn(2, rows, width).to(DEVICE, dtype)
    residual = Residual(random_norm(width, before), 0.4, 0.9, random_norm(width, after))
    expected = 0.9 * (hidden + 0.4 * normed(branch, residual.branch_norm))
    total, next_input = add_and_norm(residual, hidden, branch)
    assert_close(total, expected, dtype)
    assert_close(next_input, normed(expected, residual.next_norm), dtype)


def test_a_norm_without_a_branch_takes_some_columns_of_a_product(dtype):
    torch.manual_seed(0)
    x, norm = torch.randn(35, 200).to(DEVICE, dtype)[:, 64:160], random_norm(96)
    assert_close(add_and_norm(Residual(None, 1, 1, norm), x, None)[1], normed(x, norm), dtype)


def clamped_swiglu(gate, up):
    gate = gate.clamp(max=3)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-3, 3) + 1)


def halves(rows):
    return rows.chunk(2, dim=1)


def in_turns(width):
    return lambda rows: rows.unflatten(1, (-1, 2 * width)).chunk(2, dim=2)


def a_gate_for_each_head(rows):
    return rows[:, :5, None].expand(-1, -1, 20), rows[:, 100:200].unflatten(1, (5, 20))


# Each has its formula, and takes its gate and its up from one product.
ACTIVATIONS = {
    "silu": (Activation.SILU, lambda gate, up: silu(gate) * up, halves),
    "gelu": (Activation.GELU_TANH, lambda gate, up: gelu(gate, approximate="tanh") * up, halves),
    "relu squared": (Activation.RELU_SQUARED, lambda gate, _: gate.relu() ** 2, lambda rows: (rows, None)),
    "gpt-oss": (ClampedSwiglu(1.702, 3), clamped_swiglu, in_turns(1)),
    "a gate for each value": (Activation.SIGMOID, lambda gate, up: gate.sigmoid() * up, in_turns(50)),
    "a gate for each head": (Activation.SIGMOID, lambda gate, up: gate.sigmoid() * up, a_gate_for_each_head),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_activation(name, dtype):
    torch.manual_seed(0)
    kind, formula, split = ACTIVATIONS[name]
    rows = (2 * torch.randn(7, 1500)).to(DEVICE, dtype)
    rows[3, 0] = torch.nan
    assert_close(activate(kind, *split(rows)), formula(*split(rows.float())).flatten(1), dtype)


@pytest.mark.parametrize(
    ("shape", "pairs", "interleaved", "norms"),
    [
        ((8, 2, 128), 64, False, ""),
        ((6, 2, 96), 36, False, "qk"),
        ((3, 3, 64), 16, True, "qk"),
        ((4, 1, 64), 0, False, "qkv"),
    ],
    ids=["llama", "partial", "interleaved", "no rope, and a value norm"],
)
def test_rope_and_the_cache_write_equal_transformers(shape, pairs, interleaved, norms, dtype):
    """The queries take turns with a gate, and are scaled."""
    torch.manual_seed(0)
    batch, (query, *new), cache = step_for([(0, 1), (14, 5), (32, 1)], *shape, dtype)
    joined = torch.cat([query.repeat_interleave(2, dim=1), *new], dim=1)
    query, (key, value) = joined[:, : 2 * shape[0] : 2], joined[:, 2 * shape[0] :].chunk(2, dim=1)
    angles, scales = 6 * torch.rand(len(query), pairs).to(DEVICE), 1 + torch.rand(len(query)).to(DEVICE)
    query_norm, key_norm, value_norm = (random_norm(shape[2], part in norms) for part in "qkv")
    waves = (angles.cos(), angles.sin()) if pairs else None
    rotation = Rotation(query_norm, key_norm, value_norm, interleaved, waves, scales)

    expected = [normed(query, query_norm)[None], normed(key, key_norm)[None]]
    if pairs:
        stock = (modeling_glm4 if interleaved else modeling_phi3).apply_rotary_pos_emb
        expected = stock(*expected, *(wave.repeat(1, 2)[None] for wave in waves), unsqueeze_dim=2)
    plain_cache, kernels = widened(cache), KernelContext(batch, {})
    ForwardContext(batch).store(expected[1][0], normed(value, value_norm), plain_cache, None)

    for new in ((key, value), None):  # the second is a layer that reads an earlier one's cache
        rotated = kernels.rotate_and_store(query, new, cache, None, rotation)
        assert_close(rotated, expected[0][0] * scales[:, None, None], dtype)
        assert_close(torch.cat(cache), torch.cat(plain_cache), dtype)
