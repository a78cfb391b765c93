"""int4's calibration: what it measures, and its cache."""

import pytest
import torch

from tests.support.models.checkpoints import random_model, save_random
from tests.support.models.families import random_family_model
from tests.support.models.fine_tunes import load
from tests.support.runners import calibration_of, plain_data, random_sequences
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.quantized import calibrator
from tokenwire_server.models.weights import calibration
from tokenwire_server.runners.torch.importance import measure_importance

TEXTS = random_sequences([40, 17, 33])


def with_prior(rows):
    squares = rows.square().sum(0)
    return squares + squares.median() * 16 / len(rows)


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_e", "qwen3_moe"])
def test_importance_is_that_of_the_inputs_in_transformers(name):
    model, inputs = random_family_model(name), {}
    spec, weights = plain_data(model)
    measured = measure_importance(spec, weights, TEXTS)
    assert measured.keys() == spec.linears_by_path().keys() - {spec.head.path}
    for path, module in model.named_modules():
        if path in measured or path.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, x, path=path: inputs.setdefault(path, []).append(x))
    for text in TEXTS:
        model(input_ids=torch.tensor([text]))
    for path, calls in inputs.items():
        rows = torch.cat([call[0].flatten(0, -2) for call in calls])
        if path.endswith(".experts"):
            chosen, found = torch.cat([call[1] for call in calls]), measured[f"{path}.gate_up_proj"]
            used = chosen.unique()
            found, expected = found[used], torch.stack([with_prior(rows[(chosen == n).any(1)]) for n in used])
        else:
            found, expected = measured[path], with_prior(rows)
        torch.testing.assert_close(found.float(), expected, rtol=0.01, atol=0, msg=path)


def test_no_bit_depends_on_the_threads():
    spec, weights = plain_data(random_model("llama", hidden_size=128, intermediate_size=1200))
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(measure_importance(spec, weights, TEXTS))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_the_8_bit_layers_are_the_most_sensitive_that_fit():
    with torch.device("meta"):
        model = random_model("llama", num_hidden_layers=20, hidden_size=64, intermediate_size=256)
    chosen = calibration.sensitive_layers(plain_data(model)[0])
    assert {"model.layers.19.mlp.down_proj", "model.layers.0.mlp.down_proj"} < chosen
    assert {f"model.layers.{index}.self_attn.v_proj" for index in range(20)} < chosen
    in_layers = sum(weight.numel() for weight in model.model.layers.parameters())
    assert 0.07 < sum(model.get_submodule(path).weight.numel() for path in chosen) / in_layers <= 0.08


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Opens a model with an empty cache, and gives its importance and whether it was measured."""
    save_random(tmp_path / "model", "llama")
    monkeypatch.setenv("TOKENWIRE_KERNEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "_SEQUENCE_TOKENS", 16)
    calls = []
    monkeypatch.setattr(
        calibrator, "measure_importance", lambda *given: calls.append(1) or measure_importance(*given)
    )

    def start_once(**settings):
        calls.clear()
        config = Config(
            str(tmp_path / "model"), device="cpu", quantize="int4", **{"runner": "torch"} | settings
        )
        importance = Checkpoint(config).metadata.calibration.importance
        return {path: values.tolist() for path, values in importance.items()}, bool(calls)

    return start_once


def test_a_calibration_is_cached_until_the_weights_or_the_text_change(start, tmp_path, monkeypatch):
    first, measured = start()
    assert measured
    assert start() == start(runner="auto", backend="generate") == (first, False)
    monkeypatch.setattr(calibration, "_SEQUENCE_TOKENS", 17)
    second, measured = start()
    assert (measured, second != first) == (True, True)
    model = load(tmp_path / "model", None)
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] += 1
    model.save_pretrained(tmp_path / "model")
    assert start()[1]


def test_a_damaged_or_unwritable_cache_only_costs_time(start, tmp_path, monkeypatch, caplog):
    first, _ = start()
    (path,) = (tmp_path / "cache/calibrated").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert (start(runner="auto", backend="generate"), start()) == ((first, True), (first, False))
    monkeypatch.setenv("TOKENWIRE_KERNEL_CACHE", str(path))
    assert (start(), start()) == ((first, True), (first, True))
    assert "the next start will calibrate again" in caplog.text


def test_a_family_without_a_spec_is_quantized_without_a_calibration(tmp_path, caplog):
    save_random(tmp_path, "olmo2")
    assert calibration_of(tmp_path) == calibration.NO_CALIBRATION
    assert "int4 is not calibrated" in caplog.text
