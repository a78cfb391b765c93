"""Fingerprints of saved weights."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tokenwire_server.models.fingerprint import adapted_fingerprint, model_fingerprint
from tokenwire_server.models.source import Source

EMBEDDING, PROJECTION, NORM = "model.embed_tokens.weight", "model.layers.0.up.weight", "model.norm.weight"


@pytest.fixture
def tensors():
    shapes = {EMBEDDING: (1000, 256), PROJECTION: (1024, 256), NORM: (256,)}
    return {
        name: torch.arange(torch.Size(shape).numel()).float().view(shape) for name, shape in shapes.items()
    }


@pytest.fixture
def fingerprint(tmp_path_factory):
    def of(tensors, name="model.safetensors", save=save_file):
        folder = tmp_path_factory.mktemp("model")
        save(tensors, folder / name)
        return model_fingerprint(Source(str(folder)))

    return of


def save_shards(tensors, index):
    shards = {name: f"{number}.safetensors" for number, name in enumerate(tensors)}
    for name, shard in shards.items():
        save_file({name: tensors[name]}, index.parent / shard, metadata={"saved": "again"})
    index.write_text(json.dumps({"weight_map": shards}))


def test_the_same_weights_have_the_same_one_however_they_are_sharded(tensors, fingerprint):
    # Never edit this value: result files store fingerprints.
    assert fingerprint(tensors) == "e04376d5fbc344d59aff1d36ee8dc68f"
    assert fingerprint(tensors, "model.safetensors.index.json", save_shards) == fingerprint(tensors)


@pytest.mark.parametrize(("name", "rows"), [(PROJECTION, ...), (EMBEDDING, 777), (NORM, 255)])
@pytest.mark.parametrize("saving", [(), ("pytorch_model.bin", torch.save)], ids=["safetensors", "pickle"])
def test_training_of_one_layer_or_one_token_changes_it(tensors, fingerprint, name, rows, saving):
    before = fingerprint(tensors, *saving)
    assert fingerprint(tensors, *saving) == before
    tensors[name][rows] += 1
    assert fingerprint(tensors, *saving) != before


def test_quantizing_on_loading_changes_it(tensors, tmp_path):
    save_file(tensors, tmp_path / "model.safetensors")
    assert len({model_fingerprint(Source(str(tmp_path)), kind) for kind in ("auto", "int8", "nf4")}) == 3


def test_little_of_a_model_is_read(tensors, fingerprint, monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or pread(file, size, at))
    fingerprint(tensors)
    assert sum(sizes) == 32 * 1000 + 16 * 1024 + 4 * 256


def test_an_adapters_covers_its_base_its_weights_and_its_scale(tmp_path):
    def of(base="base", data=b"weights", **settings):
        (tmp_path / "weights").write_bytes(data)
        adapter = SimpleNamespace(weights=tmp_path / "weights", settings={"lora_alpha": 8} | settings)
        return adapted_fingerprint(base, adapter)

    assert (
        of() == of(base_model_name_or_path="/moved", use_rslora=False) == "01022b16a1e3dc0d13067e7d5ffa0a00"
    )
    assert len({of(), of(base="other"), of(data=b"trained"), of(lora_alpha=16)}) == 4
