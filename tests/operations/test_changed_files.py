"""A running server does not depend on the files that it was started from."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import devices
from tests.support.server import Server
from tokenwire_server.api.errors import LoadError
from tokenwire_server.config.settings import Config
from tokenwire_server.hf import checkpoint
from tokenwire_server.hf.lora import opening
from tokenwire_server.hf.lora.renaming import fit_adapter
from tokenwire_server.hf.mapped_weights import unmap_weights
from tokenwire_server.models.files.source import Source
from tokenwire_server.startup import adapter_loader
from tokenwire_server.startup.deployment import deploy

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")

# Drafts from the first reply would change the last bits of the second on the torch runner.
PATHS = {**devices.PATHS, "torch": [*devices.PATHS["torch"], "--speculation", "off"]}


def answer(client, **options):
    reply = client.generate("Hello", temperature=0, max_new_tokens=4, top_logprobs=2, **options)
    return reply.token_ids, reply.logprobs


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def check_that_nothing_changes(folder, ask):
    before = ask()
    for path in files_in(folder):
        with path.open("r+b") as file:  # in place, as a copy over it does
            file.write(bytes(path.stat().st_size))
    assert ask() == before
    assert str(folder) not in Path("/proc/self/maps").read_text()  # or the next step would kill pytest
    for path in files_in(folder):
        path.write_bytes(b"")
    assert ask() == before


@pytest.mark.parametrize(("name", "path"), [("nf4", "torch"), ("int8", "generate")])
def test_rewritten_quantized_weights_change_no_answer(fine_tunes, tmp_path, name, path):
    folder = shutil.copytree(fine_tunes[name].folder, tmp_path / name)
    with Server(folder, *PATHS[path]) as server:
        check_that_nothing_changes(folder, lambda: answer(server.client))


def test_rewritten_pickles_change_no_answer(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with Server(folder, *PATHS["torch"]) as server:
        check_that_nothing_changes(folder, lambda: answer(server.client))


@pytest.mark.parametrize(
    ("name", "path"), [*(("dora", path) for path in PATHS), ("new_tokens", "torch"), ("ia3", "generate")]
)
def test_rewritten_weights_and_adapters_change_no_answer(fine_tunes, tmp_path, name, path):
    base = shutil.copytree(fine_tunes["llama"].folder, tmp_path / "base")
    served = shutil.copytree(fine_tunes[name].folder, tmp_path / "served")
    names, flags = [""], ["--base-model", base, *PATHS[path]]
    if name == "dora":  # the others change the base, and cannot share it
        names += ["shop"]
        flags += [f"--adapter=shop={shutil.copytree(fine_tunes['lora'].folder, tmp_path / 'shop')}"]
    with Server(served, *flags) as server:
        check_that_nothing_changes(tmp_path, lambda: [answer(server.client, adapter=n) for n in names])


def test_an_adapter_that_is_loaded_later_meets_the_base_as_it_was(fine_tunes, tmp_path):
    base = shutil.copytree(fine_tunes["llama"].folder, tmp_path / "files/base")
    (base / "chat_template.jinja").write_text("the base's: {{ messages[0].content }}")
    model = shutil.copytree(fine_tunes["dora"].folder, tmp_path / "files/served")
    (model / "chat_template.jinja").write_text("the served adapter's: {{ messages[0].content }}")
    later = shutil.copytree(fine_tunes["lora"].folder, tmp_path / "run/later")
    for path in base.glob("tokenizer*"):
        shutil.copy(path, model)
        shutil.copy(path, later.parent)
    (tmp_path / "keys").write_text("an-admin-key")
    flags = ["--base-model", base, "--admin-key-file", tmp_path / "keys", "--adapter-root", later.parent]
    with Server(model, *flags, admin_key="an-admin-key") as server:
        for path in files_in(tmp_path / "files"):
            path.write_text("half written")
        server.client.load_adapter("later", str(later))
        chat = [{"role": "user", "content": "Hi"}]
        assert server.client.tokenize(messages=chat, adapter="later").rendered_prompt == "the base's: Hi"


def doubled(adapter, target):
    tensors = load_file(adapter / "adapter_model.safetensors")
    save_file({name: 2 * tensor for name, tensor in tensors.items()}, target)
    return target


@pytest.mark.parametrize("change", ["cut", "renamed over"])
def test_an_adapter_that_changes_while_it_loads_is_served_as_it_was_read(
    fine_tunes, tmp_path, monkeypatch, change
):
    folder = shutil.copytree(fine_tunes["lora"].folder, tmp_path / "root/adapter")
    weights, other = folder / "adapter_model.safetensors", doubled(folder, tmp_path / "other")
    (tmp_path / "keys").write_text("an-admin-key")
    flags = ["--admin-key-file", tmp_path / "keys", "--adapter-root", folder.parent, f"--adapter=a={folder}"]

    def fit_and_change(*arguments):
        weights.write_bytes(b"") if change == "cut" else other.replace(weights)
        return fit_adapter(*arguments)

    with Server(fine_tunes["llama"].folder, *flags, *PATHS["torch"], admin_key="an-admin-key") as server:
        monkeypatch.setattr(adapter_loader, "fit_adapter", fit_and_change)
        server.client.load_adapter("b", str(folder))
        assert answer(server.client, adapter="a") == answer(server.client, adapter="b")
        assert len(set(server.client.info().adapter_fingerprints.values())) == 1


def test_an_adapter_that_is_written_while_it_is_read_is_refused(fine_tunes, tmp_path, monkeypatch):
    folder = shutil.copytree(fine_tunes["lora"].folder, tmp_path / "adapter")
    weights, other = folder / "adapter_model.safetensors", doubled(folder, tmp_path / "other")
    monkeypatch.setattr(opening, "check_size", lambda *_: weights.write_bytes(other.read_bytes()))
    with pytest.raises(LoadError, match="changed while it was being loaded"):
        opening.open_adapter(Source(str(folder)))


@pytest.mark.parametrize("name", ["base/model.safetensors", "served/adapter_model.safetensors"])
def test_weights_that_are_replaced_during_the_start_end_it(fine_tunes, tmp_path, monkeypatch, name):
    base = shutil.copytree(fine_tunes["llama"].folder, tmp_path / "base")
    served = shutil.copytree(fine_tunes["lora"].folder, tmp_path / "served")

    def replace_and_fit(*arguments):
        shutil.copy(tmp_path / name, tmp_path / "new").replace(tmp_path / name)
        return fit_adapter(*arguments)

    monkeypatch.setattr(checkpoint, "fit_adapter", replace_and_fit)
    with pytest.raises(LoadError, match=f"{name} changed while it was being loaded"):
        deploy(Config(str(served), base_model=str(base), backend="generate"))


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_unmapping_holds_no_weight_twice(tmp_path):
    size = 2**27
    save_file({"weight": torch.ones(size // 4)}, tmp_path / "weights")
    model = torch.nn.ParameterDict(load_file(tmp_path / "weights"))
    assert model.weight.min() == 1  # all of it is resident now
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_bytes()
    unmap_weights(model)
    assert peak_bytes() - before < size / 2
    assert model.weight.min() == 1
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_unmapping_keeps_views_shared_and_leaves_borrowed_memory_alone():
    array = np.ones((64, 1024), np.float32)
    model = torch.nn.Module()
    model.whole = torch.from_numpy(array)
    model.column = model.whole[1:, 3]
    unmap_weights(model)
    model.whole[2, 3] = 5
    assert model.column[:3].tolist() == [1, 5, 1]
    assert (array == 1).all()
