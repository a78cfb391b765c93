"""The grouped kernel for experts against plain torch, and what stands in for it."""

import pytest
import torch

from tests.gpu.support import TOLERANCES
from tests.support.devices import DEVICE
from tests.support.models.families import random_family_model
from tokenwire_server.hf.backends.batched import BatchedModel
from tokenwire_server.runners.torch.kernels.linear.experts import grouped_linear
from tokenwire_server.runners.torch.operations import Routing

EXPERTS, INPUTS, OUTPUTS = 5, 150, 70


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("transposed", [False, True], ids=["by output", "by input"])
@pytest.mark.parametrize("counts", [(0, 1, 0, 0, 1), (17, 0, 16, 3, 0), (1, 130, 0, 64, 5)], ids=str)
def test_each_row_gets_its_own_expert(counts, transposed, dtype):
    torch.manual_seed(0)
    experts = torch.arange(EXPERTS).repeat_interleave(torch.tensor(counts))
    experts = experts[torch.randperm(len(experts))].to(DEVICE)
    x = torch.randn(len(experts), INPUTS).to(DEVICE, dtype)
    stack = (torch.randn(EXPERTS, OUTPUTS, INPUTS) / INPUTS**0.5).to(DEVICE, dtype)
    stack[[count == 0 for count in counts]] = torch.nan
    stack = stack.mT.contiguous().mT if transposed else stack
    expected = torch.einsum("roi,ri->ro", stack[experts].float(), x.float())
    actual = grouped_linear(x, stack, Routing.of(experts, EXPERTS))
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=TOLERANCES[dtype])


@pytest.mark.parametrize(("loaded", "used"), [("auto", "grouped_mm"), ("eager", "eager")])
def test_a_family_without_a_spec_copies_no_expert(loaded, used):
    model = random_family_model("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0).to(DEVICE)
    model.config._experts_implementation = loaded
    BatchedModel(model)
    assert model.model.layers[0].mlp.experts.config._experts_implementation == used
