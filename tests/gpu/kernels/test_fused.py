"""The kernels of a fused layer against plain torch: the residual and its norms, the activation, and rope."""

import pytest
import torch
from torch.nn.functional import gelu, silu
from transformers.models.glm4 import modeling_glm4
from transformers.models.phi3 import modeling_phi3

from tests.gpu.test_attention import TOLERANCES, step_for
from tests.support.devices import DEVICE
from tokenwire_server.models.spec import Activation
from tokenwire_server.runners.torch.operations import Scoring
from tokenwire_server.runners.torch.kernels import activation, rope
from tokenwire_server.runners.torch.kernels.residual import Residual, RmsNorm
from tokenwire_server.runners.torch.kernels.self_test import widened
from tokenwire_server.runners.torch.kernels.step import KernelStep
from tokenwire_server.runners.torch.plain import PlainStep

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
    hidden, branch = torch.randn(2, 1, rows, width).to(DEVICE, dtype)
    residual = Residual(random_norm(width, before), 0.4, random_norm(width, after))
    expected = hidden + 0.4 * normed(branch, residual.branch_norm)
    total, next_input = residual(hidden, branch)
    assert_close(total, expected, dtype)
    assert_close(next_input, normed(expected, residual.next_norm), dtype)


@pytest.mark.parametrize(
    ("kind", "function"),
    [(Activation.SILU, silu), (Activation.GELU_TANH, lambda x: gelu(x, approximate="tanh"))],
    ids=["silu", "gelu"],
)
def test_the_gated_activation(kind, function, dtype):
    torch.manual_seed(0)
    gate, up = (2 * torch.randn(7, 1500)).to(DEVICE, dtype).chunk(2, dim=1)
    assert_close(activation.gated(kind, gate, up.contiguous()), function(gate.float()) * up, dtype)


@pytest.mark.parametrize(
    ("shape", "pairs", "interleaved", "norms"),
    [
        ((8, 2, 128), 64, False, False),
        ((6, 2, 96), 36, False, True),
        ((3, 3, 64), 16, True, True),
        ((4, 1, 64), 0, False, True),
    ],
    ids=["llama", "partial", "interleaved", "no rope"],
)
def test_rope_and_the_cache_write_equal_transformers(shape, pairs, interleaved, norms, dtype):
    torch.manual_seed(0)
    batch, rows, cache = step_for([(0, 1), (14, 5), (32, 1)], *shape, dtype)
    query, key, value = torch.cat(rows, dim=1).split([shape[0], shape[1], shape[1]], dim=1)
    angles = (6 * torch.rand(len(query), pairs)).repeat(1, 2).to(DEVICE)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    query_norm, key_norm = random_norm(shape[2], norms), random_norm(shape[2], norms)
    rotation = rope.Rotation(query_norm, key_norm, pairs, interleaved, (cos, sin) if pairs else None)

    expected = [normed(query, query_norm)[None], normed(key, key_norm)[None]]
    if pairs:
        stock = (modeling_glm4 if interleaved else modeling_phi3).apply_rotary_pos_emb
        expected = stock(*expected, cos[None].float(), sin[None].float(), unsqueeze_dim=2)
    plain_cache = widened(cache)
    PlainStep(batch).attend(expected[0][0], expected[1][0], value.float(), plain_cache, Scoring(1))

    pages = KernelStep(batch, {}).tables_on(query.device).pages
    assert_close(rope.rotate_and_write(query, key, value, *cache, pages, rotation), expected[0][0], dtype)
    assert_close(torch.cat(cache), torch.cat(plain_cache), dtype)
