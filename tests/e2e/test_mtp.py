"""A base's multi-token head is found with no flag, saves steps, and changes nothing else."""

import logging
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from tests.support.devices import PATHS
from tests.support.models.families import random_family_model, random_lora
from tests.support.models.fp8 import BLOCKS, quantized
from tests.support.models.heads import FILE, Head
from tests.support.models.int4 import edit_quantization
from tests.support.models.tokenizers import byte_level
from tests.support.server import Server
from tokenwire_server.startup import draft

PROMPT, NEW_TOKENS = "Once upon a time", 40


@pytest.fixture(autouse=True)
def _cheap_drafts(monkeypatch, caplog):
    """A tiny model's step is no slower than its head's."""
    monkeypatch.setattr(draft, "_cost", lambda *_: 0.05)
    caplog.set_level(logging.INFO, "tokenwire_server")


def reply_and_steps(folder, *flags, path="native"):
    with Server(folder, *PATHS[path], *flags) as server, server.steps() as steps:
        reply = server.client.generate(PROMPT, max_new_tokens=NEW_TOKENS, temperature=0, top_logprobs=1)
    return (reply.token_ids, reply.logprobs), steps.count


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A Qwen3.5 as transformers saves it, its reply, and its release with a head that knows that reply."""
    bare, release = (tmp_path_factory.mktemp("mtp") / name for name in ("bare", "release"))
    (model := random_family_model("qwen3_5")).save_pretrained(bare)
    byte_level().save_pretrained(bare)
    reply, steps = reply_and_steps(bare, "--speculation", "off")
    assert steps == len(reply[0]) == NEW_TOKENS
    (head := Head(model)).learn([*byte_level().encode(PROMPT), *reply[0]])
    file = shutil.copytree(bare, release) / "model.safetensors"
    save_file(load_file(file) | head.tensors(), file, {"format": "pt"})
    return bare, reply, release, head


def test_the_plain_torch_runner_drafts_too(saved):
    _, (expected, _), release, _ = saved
    (token_ids, _), steps = reply_and_steps(release, path="torch")
    assert token_ids == expected
    assert steps < NEW_TOKENS / 2


def test_a_head_in_fp8_drafts_too(saved, tmp_path):
    bare, expected, _, head = saved
    folder, tensors = shutil.copytree(bare, tmp_path / "fp8"), head.tensors()
    for name in [name for name in tensors if name.endswith(("_proj.weight", "fc.weight"))]:
        tensors[name], tensors[f"{name}_scale_inv"], _ = quantized(tensors[name], BLOCKS["weight_block_size"])
    save_file(tensors, folder / FILE)
    edit_quantization(folder, **BLOCKS)
    reply, steps = reply_and_steps(folder)
    assert reply == expected
    assert steps < NEW_TOKENS / 2


@pytest.mark.parametrize("way", ["its own", "adapter", "flag", "card's folder", "card's cached hub id"])
def test_it_is_found_and_gives_the_same_reply_in_fewer_steps(saved, way, tmp_path, monkeypatch, caplog):
    bare, expected, release, _ = saved
    folder, flags, name = shutil.copytree(bare, tmp_path / "tuned"), [], str(release)
    if way == "its own":
        folder = release
    elif way == "adapter":
        lora = random_lora(release, lora_alpha=0.01)  # too weak to change the text that the head has learnt
        lora.save_pretrained(folder := tmp_path / "lora")
        expected, _ = reply_and_steps(folder, "--speculation", "off")
    elif way == "flag":
        flags = ["--base-model", release]
    else:
        if way == "card's cached hub id":
            name, repository = "someone/release", tmp_path / "hub" / "models--someone--release"
            shutil.copytree(release, repository / "snapshots" / "abc")
            (repository / "refs").mkdir()
            (repository / "refs" / "main").write_text("abc")
            monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
        (folder / "README.md").write_text(f"---\nbase_model: {name}\n---\n")
    reply, steps = reply_and_steps(folder, *flags)
    assert reply == expected
    assert steps < NEW_TOKENS / 2
    assert f"drafting with the multi-token head of {name!r}" in caplog.text


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("its base is not here", "the model has no mtp.* tensors"),
        ("a card that is no YAML", "the model has no mtp.* tensors"),
        ("a tensor is missing", "under the name mtp.norm.weight"),
        ("another shape", "no floats of the shape [128, 256] under the name mtp.fc.weight"),
        ("a cut file", "no drafts from the multi-token head, because"),
        ("NaN", "drafting with the multi-token head"),
        ("no memory", "need more memory than is free"),
        ("no room in the cache", "the KV cache has no room"),
    ],
)
def test_a_head_that_cannot_work_harms_nothing(saved, fault, message, tmp_path, monkeypatch, caplog):
    bare, expected, _, head = saved
    folder, tensors, flags = shutil.copytree(bare, tmp_path / "tuned"), head.tensors(), []
    match fault:
        case "its base is not here" | "a card that is no YAML":
            tensors, name = {}, "someone/absent" if "base" in fault else "[{"
            (folder / "README.md").write_text(f"---\nbase_model: {name}\n---\n")
        case "a tensor is missing":
            del tensors["mtp.norm.weight"]
        case "another shape":
            tensors["mtp.fc.weight"] = torch.zeros(128, 128)
        case "NaN":
            tensors["mtp.fc.weight"] = torch.full((128, 256), torch.nan)
        case "no memory":
            monkeypatch.setattr(draft, "available_memory", lambda: 1000)
        case "no room in the cache":
            flags = ["--kv-cache-bytes", 2_200_000, "--max-context", 1024]
    save_file(tensors, folder / FILE)
    if fault == "a cut file":
        (folder / FILE).write_bytes((folder / FILE).read_bytes()[:-9])
    reply, steps = reply_and_steps(folder, *flags)
    assert reply == expected
    assert steps > 0.8 * NEW_TOKENS  # so the steps that a good head saves are not prompt lookup's
    assert message in caplog.text
