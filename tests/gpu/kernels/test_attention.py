"""The attention kernels and the cache write against plain torch."""

import pytest
import torch

from tests.gpu.support import TOLERANCES
from tests.support.devices import DEVICE
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import BLOCK_TOKENS
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.kernels import attention
from tokenwire_server.runners.torch.kernels.context import KernelContext
from tokenwire_server.runners.torch.kernels.self_test import AttentionShape, random_step, widened
from tokenwire_server.runners.torch.operations import Scoring

MERGED_AT_ONCE = attention._MERGED_AT_ONCE  # before a simulated GPU lowers it
# Each is the tokens that are cached and those that are new.
DECODING = [(0, 1), (15, 1), (16, 1), (127, 1), (128, 1), (300, 1)]
PREFILLS = [(0, 2), (0, 37), (150, 21), (40, 1)]
SHAPES = {
    "llama": ((8, 2, 128), {}),
    "ungrouped": ((2, 2, 64), {}),
    "gemma": ((4, 2, 256), {"softcap": 2.0, "window": 45}),
    "groups of 7, head of 80": ((7, 1, 80), {"window": 130}),
    "one group wider than a tile": ((71, 1, 64), {"softcap": 50.0}),
    "gemma 4": ((8, 1, 512), {}),
    "gpt-oss": ((6, 2, 64), {"window": 128, "sinks": torch.linspace(-2, 8, 6, device=DEVICE)}),
    "deepseek": ((2, 2, 192), {"value": 128}),
    "values wider than keys": ((2, 1, 24), {"value": 144}),
}


def step_for(spans, heads, kv_heads, head, dtype, value=None):
    scoring = Scoring(2 * head**-0.5)
    shape = AttentionShape(heads, kv_heads, head, value or head, scoring, dtype, torch.device(DEVICE))
    return random_step(shape, spans)


def attended(context, rows, cache, scoring):
    context.store(*rows[1:], cache, scoring.window)
    return context.attend(rows[0], cache, scoring)


def compare(spans, shape, dtype, value=None, decodes_all=False, **options):
    batch, rows, cache = step_for(spans, *shape, dtype, value)
    scoring = Scoring(2 * shape[2] ** -0.5, **options)
    plain_cache = widened(cache)
    expected = attended(ForwardContext(batch), [tensor.float() for tensor in rows], plain_cache, scoring)
    kernels = KernelContext(batch, {})
    kernels.decodes_all = decodes_all
    actual = attended(kernels, rows, cache, scoring)
    torch.testing.assert_close(widened(cache), plain_cache, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("spans", [DECODING, PREFILLS], ids=["decode", "prefill"])
@pytest.mark.parametrize("name", SHAPES)
def test_attention_and_the_cache_equal_plain_torch(name, spans, dtype):
    shape, options = SHAPES[name]
    compare(spans[-2:] if shape[0] * shape[2] >= 4096 else spans, shape, dtype, **options)


@pytest.mark.parametrize("name", ["llama", "ungrouped", "gemma", "groups of 7, head of 80", "gpt-oss"])
def test_the_rows_of_drafts_share_tiles_of_the_decode_kernel(name, monkeypatch):
    """One draft crosses the end of a segment, and one fills more than a tile."""
    shape, options = SHAPES[name]
    monkeypatch.delattr(attention, "prefill")
    spans = [(126, 3), (20, 1), (140, 16 * shape[1] // shape[0] + 1)]
    compare(spans, shape, torch.float32, decodes_all=True, **options)


@pytest.mark.parametrize("name", ["gemma", "gpt-oss", "deepseek"])
def test_batch_invariant_attention_equals_plain_torch(name):
    shape, options = SHAPES[name]
    compare([(0, 1), (300, 1), (250, 21)], shape, torch.float16, batch_invariant=True, **options)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(("window", "programs"), [(None, 1), (None, 2048), (4096, 2048), (1, 1)])
def test_a_long_context_is_split(monkeypatch, window, programs, batch_invariant):
    monkeypatch.setattr(attention, "_PROGRAMS", programs)
    monkeypatch.setattr(attention, "_MERGED_AT_ONCE", MERGED_AT_ONCE)
    compare([(4200, 1), (300, 1)], (2, 1, 64), torch.float32, window=window, batch_invariant=batch_invariant)


@pytest.mark.parametrize("spoiled", [0, 1], ids=["key", "value"])
def test_nan_reaches_its_own_sequence_and_no_other(spoiled):
    batch, rows, cache = step_for([(200, 1), (200, 1), (20, 3), (20, 3)], 2, 1, 64, torch.float32)
    cache[spoiled][batch.block_tables[[0, 2], 0] * BLOCK_TOKENS] = torch.nan
    output = attended(KernelContext(batch, {}), rows, cache, Scoring(0.1, softcap=5.0))
    assert output.isnan().flatten(1).any(1).tolist() == [True, False, True, True, True, False, False, False]


@pytest.mark.parametrize(
    ("head", "value_type", "cause"),
    [(64, torch.float16, "differ in type"), (520, torch.float32, "wider than 512")],
)
def test_what_the_kernels_lack_is_refused(head, value_type, cause):
    batch, (query, *_), (keys, values) = step_for([(0, 1)], 1, 1, head, torch.float32)
    with pytest.raises(UnsupportedError, match=cause):
        KernelContext(batch, {}).attend(query, (keys, values.to(value_type)), Scoring(1))
