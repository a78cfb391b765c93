"""Our safetensors reader against what transformers loads from the same files."""

import json
import os
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models.checkpoints import save_random
from tests.support.models.families import random_family_model
from tests.support.models.family_configs import FAMILIES
from tests.support.models.family_table import NATIVE
from tests.support.models.int4 import save_4_bit
from tests.support.models.mxfp4 import save_mxfp4
from tests.support.models.tokenizers import byte_level
from tokenwire_server.api.errors import LoadError, UnsupportedError
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.direct import open_directly
from tokenwire_server.hf.saved import open_model
from tokenwire_server.models.files.checkpoint_sources import find_sources
from tokenwire_server.models.weights.safetensors import saved_tensors
from tokenwire_server.runners.cpu import build
from tokenwire_server.runners.cpu.runner import NativeRunner
from tokenwire_server.runners.torch.decoder import Decoder

WEIGHTS = "model.safetensors"


def direct(folder, **settings):
    config = Config(str(folder), device="cpu", **settings)
    return open_directly(open_model(find_sources(config), config))


def check_equals_the_bridge(folder, **settings):
    ours = direct(folder, **settings)
    loaded = Checkpoint(Config(str(folder), device="cpu", backend="generate", **settings))
    theirs = loaded.take_plain()
    assert (ours.spec, ours.weights.dtype) == (theirs.spec, theirs.weights.dtype)
    assert ours.weights.entries.keys() == theirs.weights.entries.keys()
    assert len({*ours.weights.entries.values()}) == len({*theirs.weights.entries.values()})  # the same ties
    for name, entry in ours.weights.entries.items():
        other = theirs.weights.entries[name]
        assert (entry.shape, entry.format, entry.is_linear) == (other.shape, other.format, other.is_linear), (
            name
        )
        one, two = (
            each if isinstance(each, torch.Tensor) else vars(each) for each in (entry.read(), other.read())
        )
        if isinstance(one, dict):
            assert one.pop("kind", None) == two.pop("kind", None)
        torch.testing.assert_close(one, two, rtol=0, atol=0, msg=name)
    for name in ("fingerprint", "quantization", "context_tokens", "vocabulary_rows", "generation"):
        assert getattr(ours.metadata, name) == getattr(loaded.metadata, name), name
    assert (ours.updates or {}).keys() == (loaded.updates or {}).keys()
    for path, update in (ours.updates or {}).items():
        torch.testing.assert_close(vars(update), vars(loaded.updates[path]), rtol=0, atol=0)


def change_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})


@pytest.mark.parametrize("name", {FAMILIES[name].model_type: name for name in NATIVE}.values())
def test_each_family_reads_as_transformers_loads_it(name, tmp_path):
    """Saved in float32 and served in 16 bits, which shows the tensors that transformers keeps wide."""
    random_family_model(name).save_pretrained(tmp_path, max_shard_size="500KB")
    byte_level().save_pretrained(tmp_path)
    check_equals_the_bridge(tmp_path, dtype="float16" if name == "gpt_oss" else "bfloat16")


@pytest.mark.parametrize("name", ["nf4", "fp4", "int8", "qlora", "qdora", "head"])
def test_bitsandbytes_checkpoints_and_plain_loras(fine_tunes, name):
    check_equals_the_bridge(fine_tunes[name].folder)


@pytest.mark.parametrize(("layout", "act_order"), [("gptq", True), ("awq", False)])
def test_gptq_and_awq(tmp_path, layout, act_order):
    save_4_bit(tmp_path, layout, 32, act_order)
    check_equals_the_bridge(tmp_path)


def test_mxfp4_whose_config_names_no_dtype(tmp_path):
    check_equals_the_bridge(save_mxfp4(tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["int8", "int4", "nf4"])
def test_quantizing_gives_the_codes_of_transformers_in_the_same_layers(tmp_path, kind, dtype):
    save_random(tmp_path, "qwen2", dtype=dtype)
    check_equals_the_bridge(tmp_path, quantize=kind)
    formats = Counter(entry.format for entry in direct(tmp_path, quantize=kind).weights.entries.values())
    assert formats - Counter({"": formats[""]}) == ({"int4": 12, "int8": 2} if kind == "int4" else {kind: 14})


def test_generation_settings_that_are_only_in_config_json_are_kept(tmp_path):
    save_random(tmp_path, "llama")
    (tmp_path / "generation_config.json").unlink()
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"repetition_penalty": 1.5}))
    check_equals_the_bridge(tmp_path)
    assert direct(tmp_path).metadata.generation.sampling["repetition_penalty"] == 1.5


def test_a_tied_head_that_is_saved_too_is_read_only_if_it_is_equal(tmp_path):
    save_random(tmp_path, "qwen2", tie_word_embeddings=True)
    change_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    check_equals_the_bridge(tmp_path)
    change_tensors(tmp_path, lambda t: t["lm_head.weight"][5].neg_())
    with pytest.raises(UnsupportedError, match="tied tensors"):
        direct(tmp_path)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(NORM), f"under the name {NORM}"),
        (lambda t: t.update({NORM: t[NORM][:-1]}), f"under the name {NORM}"),
        (lambda t: t.update({NORM: t[NORM].int()}), f"under the name {NORM}"),
        (lambda t: t.update({"model.norm.bias": t[NORM].clone()}), "no use for the tensor model.norm.bias"),
        (lambda t: t.update({f"_orig_mod.{NORM}": t[NORM].clone()}), "saved twice"),
    ],
)
def test_a_layout_that_the_rules_do_not_cover_is_never_guessed_at(tmp_path, change, cause):
    save_random(tmp_path, "llama")
    change_tensors(tmp_path, change)
    with pytest.raises(UnsupportedError, match=cause):
        direct(tmp_path)


def test_a_file_that_is_cut_is_an_error_and_no_signal(tmp_path):
    save_file({"a": torch.ones(4), "b": torch.ones(5000)}, path := tmp_path / WEIGHTS)
    _, last = saved_tensors([path])
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(LoadError, match="changed while it was being loaded"):
        last.read()
    with pytest.raises(ValueError, match="its header describes"):
        saved_tensors([path])


@pytest.mark.parametrize("name", ["gemma4_e", "qwen3_next", "gpt_oss"])
@pytest.mark.parametrize("runner", ["native", "torch"])
def test_a_runner_reads_each_matrix_once_and_changes_none(name, runner, tmp_path):
    random_family_model(name).save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    model, given = direct(tmp_path), []

    def noting(entry):
        return replace(entry, read=lambda: given.append((entry, entry.read())) or given[-1][1])

    noted = {entry: noting(entry) for entry in model.weights.entries.values()}
    weights = replace(
        model.weights, entries={name: noted[entry] for name, entry in model.weights.entries.items()}
    )
    if runner == "native":
        NativeRunner(model.spec, weights, 64, 1, build.best_flags())
    else:
        Decoder(model.spec, weights)
    assert {entry for entry, _ in given} == noted.keys()
    large = Counter(entry for entry, tensor in given if tensor.numel() > 1024)
    assert set(large.values()) == {1}
    assert all(torch.equal(tensor, entry.read()) for entry, tensor in given)
