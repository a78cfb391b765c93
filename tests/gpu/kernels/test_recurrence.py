"""The kernels for hybrids' convolutions and recurrences against plain torch."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from tests.support.devices import DEVICE
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.kernels import recurrence

# Each is a start, a length, and the slots that it reads and writes. Two go on from one snapshot.
SPANS = [(0, 1, (1, 2)), (7, 1, (3, 4)), (7, 2, (3, 5)), (0, 2, (1, 6)), (4, 35, (0, 7))]
BATCH = Batch.of([Span([0] * length, start, [0] * 3, 0, state_slots=slots) for start, length, slots in SPANS])
ROWS = len(BATCH.token_ids)


def random(*size):
    return torch.randn(*size).to(DEVICE)


def compare(name, state_shape, before, after):
    """`before` and `after` are the arguments on either side of the slots."""
    slots = random(8, *state_shape)
    slots[[1, 2, 4, 5, 6, 7]] = torch.nan  # never written so far
    plain_slots = slots.clone()
    expected = getattr(ForwardContext(BATCH), name)(*before, plain_slots, *after)
    padded = torch.from_numpy(np.pad(recurrence.span_table(BATCH), ((0, 2), (0, 0)))).to(DEVICE)
    actual = getattr(recurrence, name)(padded, *before, slots, *after)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(slots, plain_slots, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(("taps", "channels"), [(4, 200), (3, 64), (2, 128)])
def test_the_convolution(taps, channels):
    torch.manual_seed(0)
    weights, bias, x = random(taps, channels), random(channels), random(ROWS, 2 * channels)[:, :channels]
    compare("convolve", (taps - 1, channels), (weights, bias), (x,))


@pytest.mark.parametrize("delta_rule", [True, False], ids=["gated delta", "mamba 2"])
@pytest.mark.parametrize(("heads", "key", "value"), [(2, 128, 40), (3, 12, 20)])
def test_the_recurrence(heads, key, value, delta_rule):
    torch.manual_seed(0)
    queries, keys = normalize(random(2, ROWS, heads, key), dim=-1)
    log_decays, rates = -random(ROWS, heads, 1).abs() / 4, random(ROWS, heads, 1).sigmoid()
    inputs = (random(ROWS, heads, value), queries, keys, log_decays, rates)
    compare("scan", (heads, key, value), (delta_rule,), inputs)
