"""What a start leaves out: a comparison that has passed before, and libraries that are not needed."""

import json
import shutil
import sys

import pytest
import torch

from tests.support.models.checkpoints import save_random
from tests.support.models.fine_tunes import load
from tests.support.processes import run
from tests.support.runners import loaded_by_transformers
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config
from tokenwire_server.hf import checkpoint, footprint
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.quantized.bnb_layers import is_quantized
from tokenwire_server.models.tolerances import Tolerances
from tokenwire_server.runners.cpu import build
from tokenwire_server.startup import candidates, comparison, passed_comparisons
from tokenwire_server.startup.selection import start_backend


@pytest.fixture
def compares(tmp_path, monkeypatch):
    """Starts a backend with an empty record of comparisons, and tells whether it compared."""
    library = build.library_path(build.best_flags())
    (cache := tmp_path / "cache").mkdir()
    shutil.copy(library, cache)
    monkeypatch.setenv("TOKENWIRE_KERNEL_CACHE", str(cache))
    check, calls = comparison.Comparison.check, []
    monkeypatch.setattr(comparison.Comparison, "check", lambda *given: calls.append(1) or check(*given))

    def start(folder, **settings):
        calls.clear()
        start_backend(Config(str(folder), runner="native", **settings)).backend.close()
        return bool(calls)

    return start


def test_a_comparison_is_repeated_only_after_a_change(compares, checkpoints, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "model")
    assert (compares(folder), compares(folder), compares(checkpoints["llama"])) == (True, False, False)
    for settings in ({"dtype": "bfloat16"}, {"quantize": "int4"}, {"max_context": 64}):
        assert (compares(folder, **settings), compares(folder, **settings)) == (True, False)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"a_new_setting": 1}))
    assert compares(folder)
    model = load(folder, None)
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    model.save_pretrained(folder)
    assert (compares(folder), compares(folder)) == (True, False)
    monkeypatch.setattr(passed_comparisons, "version", lambda library: "99.0.0")
    assert compares(folder)


def test_an_adapter_is_compared_even_if_its_base_has_passed(compares, fine_tunes):
    assert compares(fine_tunes["llama"].folder)
    assert (compares(fine_tunes["lora"].folder), compares(fine_tunes["lora"].folder)) == (True, False)


def test_a_failed_comparison_is_not_remembered(compares, checkpoints, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(candidates, "tolerances", lambda precision: Tolerances(0, 0, 0))
        with pytest.raises(Exception, match="logits differ"):
            compares(checkpoints["llama"])
    assert compares(checkpoints["llama"])


def test_a_cache_that_cannot_be_written_only_costs_the_comparison(compares, checkpoints, tmp_path):
    (tmp_path / "cache" / "compared").touch()
    assert (compares(checkpoints["llama"]), compares(checkpoints["llama"])) == (True, True)


@pytest.mark.parametrize("model_type", ["olmo2", "t5", "gpt2"])
def test_int8_is_bitsandbytes_own_without_a_spec(tmp_path, model_type, monkeypatch):
    save_random(tmp_path, model_type)
    load, loaded = checkpoint.load_model, []
    monkeypatch.setattr(checkpoint, "load_model", lambda *given: loaded.append(load(*given)) or loaded[-1])
    started = start_backend(Config(str(tmp_path), quantize="int8", device="cpu"))
    started.backend.close()
    assert started.execution.runner != "native"
    assert any(map(is_quantized, loaded[-1].modules()))


def test_a_change_of_dtype_never_copies_more_than_the_memory_check_allowed(tmp_path, monkeypatch):
    save_random(tmp_path, "llama", dtype=torch.bfloat16)
    unquantized = 4 * load(tmp_path, None).num_parameters()
    monkeypatch.setattr(footprint, "available_memory", lambda: unquantized - 1)

    model = loaded_by_transformers(tmp_path, quantize="int8", dtype="float32")
    assert any(map(is_quantized, model.modules()))  # bitsandbytes quantizes each tensor as it arrives
    with pytest.raises(StartupError, match="weights need at least"):
        Checkpoint(Config(str(tmp_path), quantize="int4", dtype="float32", device="cpu"))


def test_a_full_model_starts_without_peft_and_bitsandbytes(checkpoints):
    script = f"""
import sys
from tokenwire_server.config.settings import Config
from tokenwire_server.startup.deployment import deploy
for kind in ("auto", "int8", "int4"):
    deploy(Config({str(checkpoints["llama"])!r}, runner="native", quantize=kind)).backend.close()
print([name for name in ("transformers", "peft", "bitsandbytes") if name in sys.modules])
"""
    assert run(sys.executable, "-c", script).stdout.strip() == "['transformers']"
