"""The 4-bit kernel against dequantized weights, its choice by timing, and 4-bit models in the engine."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import linear

from tests.gpu.test_attention import TOLERANCES
from tests.gpu.test_engine import AT_FULL_SPEED
from tests.support.devices import DEVICE
from tests.support.engines import backend_for
from tests.support.int4 import save_4_bit
from tests.support.reference import Reference
from tokenwire_server.models import int4
from tokenwire_server.models.quantization import bitsandbytes, compute_in_model_dtype, dense_weight
from tokenwire_server.runners.torch.kernels import four_bit as kernel
from tokenwire_server.runners.torch.patches import four_bit, projections, timing

SMALL = ("--max-running", 1, "--max-context", 20)
OUTPUTS = 70
SECONDS = timing.Stopwatch.seconds  # before a simulated GPU replaces it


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


LAYERS = {
    "nf4, double quantized": lambda dtype: bnb_layer(320, dtype),
    "nf4, blocks across rows": lambda dtype: bnb_layer(80, dtype, compress_statistics=False),
    "fp4 in bfloat16 storage": lambda dtype: bnb_layer(
        128, dtype, quant_type="fp4", quant_storage=torch.bfloat16
    ),
    "int4": lambda dtype: int4_layer(288, dtype),
    "int4, blocks of 8": lambda dtype: int4_layer(72, dtype),
    "int4, blocks of 128, act-order": lambda dtype: int4_layer(384, dtype, 128, ordered=True),
    "int4, a block a row": lambda dtype: int4_layer(288, dtype, 288),
}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_each_tiling_equals_the_dequantized_weights(name, dtype):
    torch.manual_seed(0)
    module = LAYERS[name](dtype)
    layer = four_bit.layer_of(module)
    for tiling in kernel.TILINGS:
        x = torch.randn(1, tiling.rows + 3, module.in_features).to(DEVICE, dtype)
        expected = linear(x.float().cpu(), dense_weight(module), module.bias.float().cpu())
        torch.testing.assert_close(
            layer.run(tiling, x).float().cpu(), expected, rtol=0, atol=TOLERANCES[dtype]
        )


def test_joining_nf4_layers_frees_their_own_codes_and_scales():
    layers = [four_bit.layer_of(bnb_layer(64)) for _ in range(2)]
    old = [
        StorageWeakRef(part.untyped_storage()) for part in (layers[0].weight.codes, layers[0].weight.scales)
    ]
    assert projections._joined_four_bit(layers, None).weight.shape == (2 * OUTPUTS, 64)
    assert [storage.expired() for storage in old] == [True, True]


def test_each_bucket_takes_what_was_the_fastest_there(monkeypatch):
    """The times are made up: bitsandbytes wins up to 4 rows and from 512 on."""
    module, calls = bnb_layer(64), []
    stock, ours = module.forward, kernel.linear
    module.forward = lambda x: calls.append(("bitsandbytes", len(x))) or stock(x)
    monkeypatch.setattr(kernel, "linear", lambda *a: calls.append((a[2].rows, len(a[3]))) or ours(*a))

    def seconds(_, work):
        work()
        winner, rows = calls[-1]
        return (0 if not 4 < rows < 512 else 2) if winner == "bitsandbytes" else 1 / winner

    monkeypatch.setattr(timing.Stopwatch, "seconds", seconds)
    with ExitStack() as undo:
        four_bit.install([module], torch.float32, undo)
        calls.clear()
        for rows in (1, 4, 5, 17, 256, 257, 1500):
            x = torch.randn(rows, 64).to(DEVICE)
            torch.testing.assert_close(module(x), stock(x), rtol=0, atol=1e-4)
    assert [winner for winner, _ in calls] == [*["bitsandbytes"] * 2, 16, 32, 128, *["bitsandbytes"] * 2]


def test_the_stopwatch_times_replays_of_a_graph_and_takes_the_shortest(monkeypatch):
    counter, clock, calls = torch.zeros(1).to(DEVICE), iter([0, 5, 10, 12, 20, 29]), []
    monkeypatch.setattr(timing, "perf_counter", lambda: next(clock))
    assert SECONDS(timing.Stopwatch(counter.device), lambda: calls.append(counter.add_(1))) == 2
    assert len(calls) <= 2 < 4 <= counter.item()


@pytest.fixture(scope="module")
def gptq(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    dense = save_4_bit(folder, "gptq", act_order=True, num_hidden_layers=1)
    return folder, Reference(folder, dense).answer({"prompt": "Hi"})


def packed_layers(backend):
    return sum(isinstance(weight, int4.Int4Weight) for weight in backend.backend.runner._model.parameters())


def wrong_kernel(patch):
    right = kernel.linear
    patch.setattr(timing.Stopwatch, "seconds", lambda *_: 1.0)  # so that it is chosen on a real card too
    patch.setattr(kernel, "linear", lambda *given: 1.01 * right(*given))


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
    flags = (*SMALL, "--quantize", "nf4", "--cuda-graphs", "off")
    with backend_for(checkpoints["llama"], *flags) as backend:
        assert "no 4-bit kernel" not in backend.reason
        on_the_kernel = backend.submit([5, 6], max_new_tokens=4)()
    wrong_kernel(monkeypatch)
    with backend_for(checkpoints["llama"], *flags) as backend:
        assert "no 4-bit kernel, because the 4-bit kernels differ from plain torch" in backend.reason
        assert "no fused layers" not in backend.reason
        assert backend.submit([5, 6], max_new_tokens=4)().token_ids == on_the_kernel.token_ids
