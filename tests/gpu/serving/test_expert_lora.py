"""LoRA on experts and routers, through the engine and against peft."""

import pytest

from tests.gpu.support import GRAPHS, count_replays, flags_for, saved
from tests.support.engines import backend_for
from tests.support.models.expert_loras import ROUTERS, SETTINGS, save_lora
from tests.support.models.families import random_family_model

pytestmark = pytest.mark.usefixtures("quick_starts")

CASES = [{"prompt": "Hi"}]
SMALL = flags_for(2, 8)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    model = random_family_model("qwen3_moe", num_hidden_layers=1, hidden_size=64)
    return saved(model, tmp_path_factory.mktemp("base"))


def test_a_named_adapter_leaves_the_graphs_only_if_it_is_on_experts(base, tmp_path):
    whole = save_lora(base, tmp_path / "whole", CASES, **SETTINGS["whole"])
    routers = save_lora(base, tmp_path / "routers", CASES, target_parameters=ROUTERS, target_modules=[])
    with backend_for(base, *SMALL, f"--adapter=whole={whole.folder}") as backend:
        assert backend.reason == GRAPHS
        cases = [
            (tune.answers[0], backend.load(tune.folder, n)) for n, tune in enumerate((whole, routers), 2)
        ]
        replays = count_replays(backend.backend.runner)
        backend.check(cases[0])
        assert not replays
        backend.check(cases[1])
        assert replays
        backend.check(*cases)


def test_as_the_model_it_runs_in_the_graphs(base, tmp_path):
    tune = save_lora(base, tmp_path, CASES, **SETTINGS["whole"])
    with backend_for(tune.folder, *flags_for(2, 6)) as backend:
        assert backend.reason == GRAPHS
        backend.check((tune.answers[0], None))
