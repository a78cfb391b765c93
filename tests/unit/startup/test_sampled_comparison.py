"""A large model is compared with transformers on a sample of its layers."""

import pytest
import torch

from tests.support.engines import backend_for
from tests.support.models.families import random_family_model
from tests.support.runners import plain_data
from tokenwire_server.api.errors import StartupError
from tokenwire_server.hf import checkpoint
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.models.weights import reader
from tokenwire_server.startup import candidates
from tokenwire_server.startup.passed_comparisons import PassedComparison


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(candidates, "MOST_COMPARED_WEIGHTS", 0)
    monkeypatch.setattr(PassedComparison, "exists", lambda _: False)
    monkeypatch.setattr(PassedComparison, "save", lambda _: None)


@pytest.mark.parametrize(
    ("name", "settings", "layers"),
    [
        ("llama3", {"num_hidden_layers": 5}, [4]),
        ("smollm3", {"num_hidden_layers": 6}, [3, 5]),  # the fourth has no rope
        ("qwen3_5_text", {}, [1, 2]),
        # The last two read the keys and values of the two before them.
        (
            "gemma4_e",
            {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_hidden_layers": 6},
            [2, 3, 4, 5],
        ),
    ],
)
def test_the_sample_has_each_kind_of_layer(name, settings, layers):
    assert candidates.compared_layers(*plain_data(random_family_model(name, **settings)), None) == layers


def test_a_layer_with_an_adapter_of_its_own_is_a_kind():
    model = random_family_model("llama3", num_hidden_layers=5)
    updates = {"model.layers.1.mlp.up_proj": LowRank(torch.ones(1, 1), torch.ones(1, 1))}
    assert candidates.compared_layers(*plain_data(model), updates) == [1, 4]


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize("name", ["qlora", "new_tokens"])  # by the reader, and by the bridge
def test_the_whole_model_is_served_after_its_sample_has_matched(fine_tunes, monkeypatch, runner, name):
    kept, keep_layers = [], checkpoint.keep_layers
    with_layers = checkpoint.with_layers
    monkeypatch.setattr(
        checkpoint, "keep_layers", lambda model, layers: kept.append(layers) or keep_layers(model, layers)
    )
    monkeypatch.setattr(
        checkpoint, "with_layers", lambda cls, layers: kept.append(layers) or with_layers(cls, layers)
    )
    with backend_for(fine_tunes[name].folder, "--runner", runner) as served:
        served.check((fine_tunes[name].answers[0], None))
    assert kept == [[1]]


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_the_comparison_checks_the_reader(fine_tunes, monkeypatch, runner):
    names = reader.saved_names

    def crossed(*given):
        return {
            name: saved.replace("gate_", "?").replace("up_", "gate_").replace("?", "up_")
            for name, saved in names(*given).items()
        }

    monkeypatch.setattr(reader, "saved_names", crossed)
    with (
        pytest.raises(StartupError, match="its logits differ"),
        backend_for(fine_tunes["llama"].folder, "--runner", runner),
    ):
        pass
