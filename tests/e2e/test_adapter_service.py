"""Who may load adapters, from where, and the adapters that are refused."""

import json
import shutil
from types import SimpleNamespace

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file

import tokenwire
from tests.support.processes import BIN, run
from tests.support.server import Server, wait_until
from tokenwire.v1 import adapters_pb2, adapters_pb2_grpc
from tokenwire_server.api.errors import ForbiddenError, StartupError
from tokenwire_server.serving.adapter_registry import AdapterRegistry

KEY = "an-admin-key"
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys"
    path.write_bytes(f"\ufeff# rotated in turn\r\n{KEY}\r\nanother-key\r\n".encode())
    return path


@pytest.fixture(scope="module")
def server(fine_tunes, root, key_file):
    flags = ["--admin-key-file", key_file, "--adapter-root", root, "--adapter-root", "hub:our-team"]
    limits = [
        "--max-adapters",
        2,
        "--max-adapter-bytes",
        "300KB",
        f"--adapter=kept={fine_tunes['lora'].folder}",
    ]
    with Server(fine_tunes["llama"].folder, *flags, *limits, admin_key=KEY) as server:
        yield server


def test_a_paused_server_holds_a_request_until_it_resumes(server):
    with server.steps() as steps:
        server.client.set_paused(True)
        stream = server.client.stream("Hi", max_new_tokens=1)
        wait_until(lambda: steps.submitted)
        server.client.tokenize("Hi")  # a round trip, in which a running engine would take its step
        held = steps.count
        server.client.set_paused(False)
        assert (held, list(stream)[-1].summary.usage.completion_tokens) == (0, 1)


@pytest.fixture
def place(fine_tunes, root, tmp_path):
    """Copies a fine-tune into the allowed folder."""
    return lambda name: shutil.copytree(fine_tunes[name].folder, root / tmp_path.name / name)


def test_load_replace_list_and_unload(server, fine_tunes, place):
    client = server.client
    first = client.load_adapter("team/shop", str(place("dora")))
    replaced = client.info().adapter_fingerprints["team/shop"]
    second = client.load_adapter("team/shop", str(place("rslora")))
    assert client.info().adapter_fingerprints["team/shop"] != replaced
    assert (first.rank, second.rank, second.version) == (8, 16, first.version + 1)
    assert [adapter.name for adapter in client.list_adapters().adapters] == ["kept", "team/shop"]
    shutil.rmtree(second.source)
    fine_tunes["rslora"].check(lambda **case: client.generate(**case, adapter="team/shop"))

    with pytest.raises(tokenwire.TokenwireError, match="holds 2 adapters, which is its limit") as caught:
        client.load_adapter("third", first.source)
    assert caught.value.code == "FAILED_PRECONDITION"
    client.unload_adapter("team/shop")
    for call in (
        lambda: client.unload_adapter("team/shop"),
        lambda: client.tokenize("a", adapter="team/shop"),
    ):
        with pytest.raises(tokenwire.NotFoundError, match="the server has kept"):
            call()


def test_the_command(server, key_file, place):
    def adapters(*arguments):
        result = run(
            BIN / "tokenwire",
            "adapters",
            *arguments,
            "--address",
            server.address,
            "--admin-key-file",
            key_file,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    adapters("load", "typed", place("dora"))
    assert [entry["name"] for entry in json.loads(adapters("list", "--json"))["adapters"]] == [
        "kept",
        "typed",
    ]
    adapters("unload", "typed")
    assert server.client.info().adapters == ("kept",)


@pytest.mark.parametrize("header", [None, "Bearer wrong", f"Bearer {KEY}x", KEY, f"Basic {KEY}", "Bearer "])
def test_every_call_needs_a_key(server, header):
    stub = adapters_pb2_grpc.AdapterServiceStub(server.channel)
    calls = [
        (stub.ListAdapters, adapters_pb2.ListAdaptersRequest()),
        (stub.UnloadAdapter, adapters_pb2.UnloadAdapterRequest(name="kept")),
        (stub.LoadAdapter, adapters_pb2.LoadAdapterRequest(name="a", source="b")),
    ]
    for call, request in calls:
        with pytest.raises(grpc.RpcError) as caught:
            call(request, metadata=[("authorization", header)] if header else [])
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert (
        stub.ListAdapters(calls[0][1], metadata=[("authorization", "bearer another-key")]).max_adapters == 2
    )


def test_the_service_is_off_without_a_key_file(checkpoints):
    with (
        Server(checkpoints["scripted"], admin_key=KEY) as server,
        pytest.raises(tokenwire.TokenwireError) as caught,
    ):
        server.client.list_adapters()
    assert caught.value.code == "UNIMPLEMENTED"


def test_only_the_allowed_places_are_read(server, fine_tunes, root, place):
    outside = fine_tunes["dora"].folder
    (root / "link").symlink_to(outside)
    linked = place("dora")
    (linked / "adapter_model.safetensors").unlink()
    (linked / "adapter_model.safetensors").symlink_to(outside / "adapter_model.safetensors")
    for source in (outside, f"../{outside.parent.name}/dora", "link", linked, f"{root}-twin"):
        with pytest.raises(tokenwire.PermissionDeniedError, match="--adapter-root"):
            server.client.load_adapter("a", str(source))
    with pytest.raises(tokenwire.InvalidRequestError, match="is not a folder in any --adapter-root"):
        server.client.load_adapter("a", "strangers/adapter")
    assert server.adapter_registry.allowed_source("our-team/adapter") == "our-team/adapter"


def test_the_folder_above_an_adapter_must_be_allowed_if_it_is_read(server, fine_tunes, place):
    folder = place("dora")
    (folder.parent / "chat_template.jinja").symlink_to(fine_tunes["llama"].folder / "chat_template.jinja")
    with pytest.raises(tokenwire.PermissionDeniedError, match="--adapter-root"):
        server.client.load_adapter("a", str(folder))


@pytest.mark.parametrize("inner", ["sft", "checkpoint-10/sft"])
@pytest.mark.parametrize(
    ("link", "target", "is_read"),
    [
        ("base", "", False),
        ("other/tokenizer.json", "tokenizer.json", False),
        ("tokenizer.json", "tokenizer.json", True),
        ("additional_chat_templates", "", True),
        ("additional_chat_templates/tool_use.jinja", "chat_template.jinja", True),
        ("{inner}/deep/tokenizer.json", "tokenizer.json", True),
    ],
)
def test_a_link_to_outside_matters_only_where_it_may_be_read(
    checkpoints, tmp_path, inner, link, target, is_read
):
    adapter, link = tmp_path / inner, tmp_path / link.format(inner=inner)
    for folder in (adapter, link.parent):
        folder.mkdir(parents=True, exist_ok=True)
    (adapter / "adapter_config.json").touch()
    (adapter.parent / ("tokenizer_config.json" if inner == "sft" else "trainer_state.json")).touch()
    link.symlink_to(checkpoints["llama"] / target)
    registry = AdapterRegistry(None, None, SimpleNamespace(adapter_root=[str(tmp_path)]), lambda: None)
    if is_read:
        with pytest.raises(ForbiddenError, match="would be read from outside"):
            registry.allowed_source(inner)
    else:
        assert registry.allowed_source(inner) == str(adapter)


def changed_config(**changes):
    def change(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def changed_tensors(change):
    def rewrite(folder):
        path = folder / "adapter_model.safetensors"
        save_file({name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path)

    return rewrite


# Refused both as a named adapter and as the --model.
BROKEN = {
    "stray tensor": (
        changed_tensors(lambda t: t | {f"{Q_PROJ}x.lora_A.weight": torch.ones(8, 64)}),
        "q_projx.lora_A",
    ),
    "renamed tensors": (
        changed_tensors(lambda t: {name.replace("layers", "blocks"): v for name, v in t.items()}),
        "model.blocks.0",
    ),
    "missing layer": (
        changed_tensors(lambda t: {name: v for name, v in t.items() if Q_PROJ not in name}),
        "layers.0.self_attn.q_proj",
    ),
    "wrong shape": (
        changed_tensors(lambda t: t | {f"{Q_PROJ}.lora_A.weight": torch.ones(8, 9)}),
        "q_proj.lora_A",
    ),
    "unknown key": (changed_config(use_new_trick=True, unset_new_trick=None), "sets use_new_trick, which"),
    "unknown type": (changed_config(peft_type="NEXT"), "does not know the peft_type 'NEXT'"),
    "unrepeatable base": (changed_config(init_lora_weights="lora_ga"), "convert it to plain LoRA"),
    "span head": (changed_config(task_type="QUESTION_ANS"), "trained for QUESTION_ANS"),
    "cut short": (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"half"), "cannot load"),
    "no weights": (lambda folder: (folder / "adapter_model.safetensors").unlink(), "has no adapter_model"),
}


def assert_refused(server, fine_tunes, folder, cause):
    with pytest.raises(tokenwire.InvalidRequestError, match=cause):
        server.client.load_adapter("kept", str(folder))
    fine_tunes["lora"].check(lambda **case: server.client.generate(**case, adapter="kept"))


@pytest.mark.parametrize(("damage", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_adapter_is_refused_by_name_and_changes_nothing(server, fine_tunes, place, damage, cause):
    damage(folder := place("dora"))
    assert_refused(server, fine_tunes, folder, cause)
    with pytest.raises(StartupError, match=cause):
        Server(folder)


@pytest.mark.parametrize(
    "changes",
    [{"unsloth_training_method": "qlora", "revision": "unsloth"}, {"target_modules": "all-linear"}],
    ids=str,
)
def test_what_other_tools_write_in_the_config_is_understood(server, fine_tunes, place, changes):
    changed_config(**changes)(folder := place("lora"))
    server.client.load_adapter("kept", str(folder))
    fine_tunes["lora"].check(lambda **case: server.client.generate(**case, adapter="kept"))
    with Server(folder) as alone:
        fine_tunes["lora"].check(alone.client.generate)


def test_a_base_of_another_architecture_is_refused(server, fine_tunes, place):
    assert_refused(
        server, fine_tunes, place("gemma2_lora"), "trained on a gemma2 model, and this base is a llama"
    )
    # Mistral's layers have Llama's names and, here, its shapes.
    with pytest.raises(StartupError, match="trained on a llama model, and this base is a mistral"):
        Server(fine_tunes["lora"].folder, "--base-model", fine_tunes["mistral"].folder)


@pytest.mark.parametrize("name", ["pissa", "olora", "resized_only", "embedding_lora", "ia3"])
def test_an_adapter_that_would_change_the_base_is_refused_with_advice(server, fine_tunes, place, name):
    assert_refused(server, fine_tunes, place(name), "serve it as the --model")


def test_an_adapter_that_would_change_the_vocabulary_is_refused(server, fine_tunes, place):
    folder = place("dora")
    for file in fine_tunes["new_tokens"].folder.glob("tokenizer*"):
        shutil.copy(file, folder)
    assert_refused(server, fine_tunes, folder, "would change the shared vocabulary; serve it as the --model")


def test_size_name_and_finite_limits(server, fine_tunes, place):
    assert_refused(server, fine_tunes, place("new_tokens"), "--max-adapter-bytes is 300000")
    changed_tensors(lambda t: t | {f"{Q_PROJ}.lora_A.weight": torch.full((8, 64), torch.nan)})(
        folder := place("dora")
    )
    assert_refused(server, fine_tunes, folder, "is not finite")
    with pytest.raises(tokenwire.InvalidRequestError, match="name: must be 1 to 128"):
        server.client.load_adapter("two\nlines", str(folder))


def test_no_adapter_shares_a_base_that_the_served_one_has_changed(fine_tunes):
    with pytest.raises(
        StartupError, match=r"--adapter a: the served adapter has changed the base \(init_lora"
    ):
        Server(fine_tunes["pissa"].folder, f"--adapter=a={fine_tunes['lora'].folder}")
