"""Encoders on the packed attention kernel and in graphs, against plain torch and transformers."""

import pytest
import torch

from tests.gpu.support import TOLERANCES, raising
from tests.support.devices import DEVICE, FLAGS
from tests.support.models.encoders import save_encoder, worst_distance
from tests.support.server import Server
from tokenwire_server.models import gpu
from tokenwire_server.runners.encoder import cuda_graphs
from tokenwire_server.runners.encoder.plain import plain_attention
from tokenwire_server.runners.torch.kernels import encoder_attention
from tokenwire_server.runners.torch.kernels.encoder_attention import packed_attention

KERNEL = "unpadded on the torch runner with a Triton kernel"
SMALL = "--max-running", 4, "--max-context", 60, *FLAGS
TEXTS = ["Good.", "The keeper wound the clock."]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("biased", [False, True])
def test_the_kernel_equals_plain_attention_and_keeps_inputs_apart(dtype, biased):
    torch.manual_seed(0)
    spans = torch.tensor([[0, 1, 71, 0], [1, 70, 5, 0]], dtype=torch.int32, device=DEVICE)
    qkv = torch.randn(76, 3 * 2 * 24, device=DEVICE).to(dtype)
    qkv[71:] = torch.nan
    bias = torch.randn(2, 141, device=DEVICE).to(dtype) if biased else None
    expected = plain_attention(qkv[:71].float(), spans[:, :2], 2, bias.float() if biased else None)
    found = packed_attention(qkv, spans, 2, bias, longest=70)[:71].float()
    torch.testing.assert_close(found, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize(("model_type", "task"), [("roberta", "classify"), ("mpnet", "embed")])
def test_small_passes_are_graphs_and_a_large_one_is_not(tmp_path, monkeypatch, model_type, task):
    monkeypatch.setattr(cuda_graphs, "BUCKETS", (16, 160))
    model = save_encoder(tmp_path, model_type, task, num_hidden_layers=1)
    with Server(tmp_path, "--task", task, *SMALL) as server:
        assert server.client.info().backend_reason == f"{KERNEL} and CUDA graphs, which matches transformers"
        runner, replayed = server.backend._runner_for(None), []
        for rows, replay in runner._replays.items():
            runner._replays[rows] = lambda rows=rows, replay=replay: (replayed.append(rows), replay())
        assert worst_distance(server, model, task, TEXTS) < 1e-3
        assert replayed
        assert worst_distance(server, model, task, ["x" * 55] * 3) < 1e-3


def test_a_failed_capture_leaves_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu.GraphRecorder, "record", raising("no capture"))
    model = save_encoder(tmp_path, "bert", "embed", num_hidden_layers=1)
    with Server(tmp_path, "--task", "embed", *SMALL) as server:
        reason = server.client.info().backend_reason
        assert reason.startswith(f"{KERNEL}, which matches transformers; no CUDA graphs, because")
        assert worst_distance(server, model, "embed", TEXTS) < 1e-3
    with Server(tmp_path, "--task", "embed", "--gpu-kernels", "off", *SMALL) as server:
        assert server.client.info().backend == "padded"


def test_a_wrong_kernel_leaves_the_model_to_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(
        encoder_attention, "packed_attention", lambda *args, **options: -packed_attention(*args, **options)
    )
    model = save_encoder(tmp_path, "bert", "embed", num_hidden_layers=1)
    with Server(tmp_path, "--task", "embed", *SMALL) as server:
        info = server.client.info()
        assert info.backend == "padded"
        assert "it differs from transformers" in info.backend_reason
        assert worst_distance(server, model, "embed", TEXTS) < 1e-3
