"""Fingerprints of saved weights, and of the settings that they are served with."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from tests.support.server import Server
from tokenwire_server.models.files.fingerprint import (
    adapted_fingerprint,
    loaded_fingerprint,
    saved_fingerprint,
)
from tokenwire_server.models.files.source import Source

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
        return saved_fingerprint(Source(str(folder)))

    return of


def save_shards(tensors, index):
    shards = {name: f"{number}.safetensors" for number, name in enumerate(tensors)}
    for name, shard in shards.items():
        save_file({name: tensors[name]}, index.parent / shard, metadata={"saved": "again"})
    index.write_text(json.dumps({"weight_map": shards}))


def test_the_same_weights_have_the_same_one_however_they_are_sharded(tensors, fingerprint):
    assert fingerprint(tensors, "model.safetensors.index.json", save_shards) == fingerprint(tensors)


def test_the_first_part_is_what_results_of_version_1_hold(tensors, fingerprint):
    # Never edit these values: they are the fingerprints that the release gave.
    assert fingerprint(tensors).startswith("e04376d5fbc344d59aff1d36ee8dc68f-")
    assert loaded_fingerprint(fingerprint(tensors), "nf4", torch.float32).startswith(
        "4f5ee1019e9c24a70cfa733d241a6991-"
    )
    large = {EMBEDDING: torch.arange(3000 * 99.0).view(-1, 99), PROJECTION: torch.arange(5_000_001).int()}
    assert fingerprint(large).startswith("7c5ee8b0dedbd2cd741b609e59784841-")
    raw = ("pytorch_model.bin", lambda _, path: path.write_bytes(large[PROJECTION].numpy().tobytes()))
    assert fingerprint(large, *raw).startswith("012291aecc305bb30434d362b82e8004-")
    adapter = SimpleNamespace(digest=hashlib.sha256(b"weights").hexdigest(), settings={"lora_alpha": 8})
    assert adapted_fingerprint("base-whole", adapter).startswith("01022b16a1e3dc0d13067e7d5ffa0a00-")


@pytest.mark.parametrize("saving", [(), ("pytorch_model.bin", torch.save)], ids=["safetensors", "pickle"])
def test_any_changed_value_changes_it(fingerprint, saving):
    tensors = {"experts.up_proj": torch.ones(128, 256, 256), EMBEDDING: torch.ones(1000, 256)}
    seen = [fingerprint(tensors, *saving)]
    assert fingerprint(tensors, *saving) == seen[0]
    for name, index in [
        ("experts.up_proj", (5, 1, 44)),
        ("experts.up_proj", (127, 255, 255)),
        ("experts.up_proj", torch.arange(128) % 8 > 0),
        (EMBEDDING, (777, 100)),
    ]:
        tensors[name][index] = 0
        seen.append(fingerprint(tensors, *saving))
    assert len(set(seen)) == len(seen)


def test_rounding_on_loading_changes_it(tensors, fingerprint):
    ways = [
        ("auto", torch.float32),
        ("auto", torch.bfloat16),
        ("int8", torch.float32),
        ("nf4", torch.float32),
    ]
    assert len({loaded_fingerprint(fingerprint(tensors), *way) for way in ways}) == len(ways)


def test_an_adapters_covers_its_base_its_weights_and_its_settings():
    def of(base="a-b", digest="weights", **settings):
        saved = {"lora_alpha": 8, "target_modules": ["q", "v"]} | settings
        return adapted_fingerprint(base, SimpleNamespace(digest=digest, settings=saved))

    assert of() == of(base_model_name_or_path="/moved", use_rslora=False, target_modules=["v", "q"])
    others = [of(base="a-c"), of(digest="trained"), of(lora_alpha=16), of(init_lora_weights="pissa")]
    assert len({of(), *others}) == 5


def served(folder, *flags):
    with Server(folder, "--backend", "generate", *flags) as server:
        return server.client.info().fingerprint


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def original(checkpoints):
    return served(checkpoints["llama"])


def test_replicas_agree_whatever_their_paths_and_runners(checkpoints, original, tmp_path):
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "moved")
    edit(folder / "config.json", transformers_version="5.0.0", _name_or_path="/elsewhere")
    with Server(folder, "--runner", "torch", "--max-context", 64) as server:
        assert server.client.info().fingerprint == original
        assert server.client.generate("Hi", max_new_tokens=1).summary.fingerprint == original


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 10000.0}
CHANGES = {
    "rope": lambda folder: edit(folder / "config.json", rope_parameters=YARN),
    "generation": lambda folder: edit(folder / "generation_config.json", repetition_penalty=1.2),
    "tokenizer": lambda folder: AutoTokenizer.from_pretrained(
        folder, extra_special_tokens=["he"]
    ).save_pretrained(folder),
    "template": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_saved_setting_changes_it(checkpoints, original, tmp_path, change):
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "model")
    CHANGES[change](folder)
    assert served(folder) != original


@pytest.mark.parametrize("setting", ['system_prompt = "Be brief."', "[defaults]\ntemperature = 0.3"])
def test_a_setting_of_the_server_changes_it(checkpoints, original, tmp_path, setting):
    (tmp_path / "server.toml").write_text(setting)
    assert served(checkpoints["llama"], "--config", tmp_path / "server.toml") != original


def test_an_embedders_dense_module_changes_it(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "model")
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    settings = {"1_Pooling": {"pooling_mode": "mean"}, "2_Dense": {"out_features": 4, "bias": False}}
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for path, config in settings.items():
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(config))
        modules.append({"path": path, "type": f"sentence_transformers.models.{path[2:]}"})
    (folder / "modules.json").write_text(json.dumps(modules))

    def with_dense(value):
        save_file({"linear.weight": torch.full((4, width), value)}, folder / "2_Dense/model.safetensors")
        return served(folder)

    assert with_dense(1.0) == with_dense(1.0) != with_dense(2.0)
