"""LoRA on experts and routers: the kernels against plain torch, and the engine against peft."""

import pytest
import torch

from tests.gpu.test_engine import AT_FULL_SPEED, count_replays
from tests.gpu.test_lora import LAYERS, TOLERANCES
from tests.support.devices import DEVICE
from tests.support.engines import backend_for
from tests.support.models.expert_loras import ROUTERS, SETTINGS, save_lora
from tests.support.models.families import random_family_model
from tests.support.models.tokenizers import byte_level
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.kernels.step import KernelStep
from tokenwire_server.runners.torch.plain import PlainStep

EXPERTS, TOP_K, INPUTS, OUTPUTS = 5, 3, 150, 70
CASES = [{"prompt": "Hi"}]
SMALL = ("--max-running", 2, "--max-context", 8)


def adapter(rank, path="layer"):
    down, up = (
        torch.randn(EXPERTS, rank, INPUTS) / INPUTS**0.5,
        torch.randn(EXPERTS, OUTPUTS, rank) / rank**0.5,
    )
    return PlacedAdapter({path: LowRank(down, up).to(DEVICE)})


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_each_row_gets_its_own_adapters_expert(dtype):
    torch.manual_seed(0)
    spans = [(1, adapter(1)), (2, None), (18, adapter(20)), (1, adapter(4, "other")), (2, adapter(3))]
    batch = Batch.of([Span([0] * rows, 0, [0, 1], 0, weights) for rows, weights in spans])
    experts = torch.randint(EXPERTS, (TOP_K, len(batch.token_ids))).to(DEVICE)
    x, before = (torch.randn(*experts.shape, width).to(DEVICE, dtype) for width in (INPUTS, OUTPUTS))
    expected, actual = before.clone(), before.clone()
    PlainStep(batch).adapt("layer", False, x, expected, experts)
    KernelStep(batch, LAYERS).adapt("layer", False, x, actual, experts)
    assert (expected - before).abs().max() > 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCES[dtype])
    assert torch.equal(actual[:, [1, 2, 21]], before[:, [1, 2, 21]])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    random_family_model("qwen3_moe", num_hidden_layers=1, hidden_size=64).save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return folder


def test_a_named_adapter_leaves_the_graphs_only_if_it_is_on_experts(base, tmp_path):
    whole = save_lora(base, tmp_path / "whole", CASES, **SETTINGS["whole"])
    routers = save_lora(base, tmp_path / "routers", CASES, target_parameters=ROUTERS, target_modules=[])
    with backend_for(base, *SMALL, f"--adapter=whole={whole.folder}") as backend:
        assert backend.reason.startswith(AT_FULL_SPEED), backend.reason
        cases = [
            (tune.answers[0], backend.load(tune.folder, n)) for n, tune in enumerate((whole, routers), 2)
        ]
        replays = count_replays(backend.backend.runner)
        backend.check(cases[0])
        assert not replays
        backend.check(cases[1])
        assert replays
        backend.check(*cases)


def test_as_the_model_it_runs_on_the_kernels(base, tmp_path):
    tune = save_lora(base, tmp_path, CASES, **SETTINGS["whole"])
    with backend_for(tune.folder, *SMALL) as backend:
        assert "Triton kernels" in backend.reason.partition(";")[0], backend.reason
        backend.check((tune.answers[0], None))
