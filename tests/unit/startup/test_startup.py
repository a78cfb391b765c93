"""Which path a model is put on, and the checkpoints that are refused."""

import json
import os
import shutil
import socket
import time
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models.checkpoints import random_model, save_random
from tests.support.models.reference import STORY, Reference
from tests.support.models.tokenizers import byte_level
from tests.support.server import Server, at_once
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import HostLogits
from tokenwire_server.hf import checkpoint
from tokenwire_server.models.families.llama import Llama
from tokenwire_server.models.families.llama_like import Mistral
from tokenwire_server.runners.cpu.runner import NativeRunner
from tokenwire_server.startup import deployment, runners, selection
from tokenwire_server.startup.deployment import deploy
from tokenwire_server.startup.passed_comparisons import PassedComparison

LONGROPE = {
    "rope_parameters": {
        "original_max_position_embeddings": 32,
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    },
}
GREEDY = {"temperature": 0, "max_new_tokens": 12, "top_logprobs": 0}


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints["llama"], tmp_path / "model")


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        (
            "lfm2_moe",
            {"layer_types": ["conv", "full_attention"], "num_dense_layers": 2},
            "it has conv layers",
        ),
        (
            "llama4_text",
            {"attention_chunk_size": 64, "num_local_experts": 2, "head_dim": 16, "intermediate_size_mlp": 32},
            "chunked_attention",
        ),
        ("llama", LONGROPE, "rope changes with length"),
        ("bloom", {}, "not the torch runner"),
        ("mamba", {"state_size": 4}, "not the torch runner"),
    ],
)
def test_a_model_that_batching_would_get_wrong_runs_on_generate(tmp_path, model_type, settings, cause):
    save_random(tmp_path, model_type, **settings)
    with Server(tmp_path) as server:
        info = server.client.info()
        assert info.backend == "generate"
        assert cause in info.backend_reason
        prompts = ["Hi", STORY]
        replies = at_once(
            *(lambda prompt=prompt: server.client.generate(prompt, **GREEDY) for prompt in prompts)
        )
    for prompt, reply in zip(prompts, replies, strict=True):
        Reference(tmp_path).answer({"prompt": prompt}).check(reply)
    with pytest.raises(StartupError, match=cause):
        Server(tmp_path, "--backend", "batching")


def test_a_runner_that_differs_from_transformers_is_passed_over(checkpoints, monkeypatch):
    run = NativeRunner.run
    monkeypatch.setattr(NativeRunner, "run", lambda *args: HostLogits(-run(*args).fetch()))
    monkeypatch.setattr(PassedComparison, "exists", lambda _: False)
    with Server(checkpoints["llama"], "--device", "cpu") as server:
        info = server.client.info()
        Reference(checkpoints["llama"]).answer({"prompt": "Hi"}).check(server.client.generate("Hi", **GREEDY))
    assert info.runner == "torch"
    assert "not the native runner, because its logits differ" in info.backend_reason


def test_a_spec_that_differs_from_transformers_is_served_by_neither_runner(checkpoints, monkeypatch):
    monkeypatch.setattr(Llama, "window", lambda *_: 8)
    with Server(checkpoints["llama"], "--device", "cpu") as server:
        info = server.client.info()
        Reference(checkpoints["llama"]).answer({"prompt": "Hi"}).check(server.client.generate("Hi", **GREEDY))
    assert (info.backend, info.backend_reason.count("because its logits differ")) == ("generate", 2)


def test_the_model_is_loaded_anew_after_the_torch_runner_fails(checkpoints, monkeypatch):
    run = selection.torch_runner.TorchRunner.run
    monkeypatch.setattr(
        selection.torch_runner.TorchRunner, "run", lambda *args: HostLogits(-run(*args).fetch())
    )
    with Server(checkpoints["gpt2"]) as server:
        assert server.client.info().backend == "generate"
        Reference(checkpoints["gpt2"]).answer({"prompt": "Hi"}).check(server.client.generate("Hi", **GREEDY))


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize("name", ["lora", "new_tokens"])  # by the reader, and by the bridge
def test_transformers_model_is_gone_before_the_cache_is_sized(fine_tunes, monkeypatch, runner, name):
    models, alive, load, plan = [], [], checkpoint.load_model, runners.plan_capacity

    def noted(*given):
        models.append(weakref.ref(model := load(*given)))
        return model

    monkeypatch.setattr(checkpoint, "load_model", noted)
    monkeypatch.setattr(
        runners, "plan_capacity", lambda *given: alive.extend(m() for m in models) or plan(*given)
    )
    monkeypatch.setattr(PassedComparison, "exists", lambda _: False)
    with Server(fine_tunes[name].folder, "--runner", runner):
        assert alive == [None]


@pytest.mark.parametrize(
    ("saved", "flags", "served"),
    [
        (torch.float16, "--runner native", "float16"),
        (torch.float16, "--runner torch", "float32"),
        (torch.float16, "--backend generate", "float32"),
        (torch.float16, "--runner torch --dtype float16", "float16"),
        (torch.bfloat16, "--runner native", "bfloat16"),
        (torch.bfloat16, "--runner torch", "bfloat16"),
        (torch.float32, "--runner native --dtype bfloat16", "bfloat16"),
    ],
)
def test_auto_keeps_the_weights_and_never_computes_in_float16(tmp_path, saved, flags, served):
    save_random(tmp_path, "llama", dtype=saved)
    with Server(tmp_path, "--device", "cpu", *flags.split()) as server:
        assert server.client.info().dtype == served
        entries = server.client.generate(STORY, max_new_tokens=1, prompt_logprobs=True).prompt_logprobs
    rows = Reference(tmp_path).logprobs([entry.token_id for entry in entries])
    errors = [abs(entry.logprob - row[entry.token_id]) for entry, row in zip(entries[1:], rows, strict=False)]
    assert sum(errors) / len(errors) < 0.1


def test_threads_follow_the_quota_unless_given(checkpoints, monkeypatch):
    counts = []
    monkeypatch.setattr(deployment, "compute_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    for threads in (None, 5):
        deploy(Config(str(checkpoints["llama"]), backend="generate", threads=threads)).backend.close()
    assert counts == [3, 5]


@pytest.mark.parametrize("name", ["./typo", "/no/such/folder", "outputs/typo", "a/b/c", "~/no-such-model"])
def test_a_mistyped_folder_is_named_without_asking_the_hub(tmp_path, monkeypatch, name):
    (tmp_path / "outputs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("the hub was asked"))
    with pytest.raises(StartupError, match=f"the folder '{name}' does not exist"):
        deploy(Config(name))


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


def bring_code(folder):
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "mine.py").write_text("raise SystemExit('remote code ran')")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (drop_a_tensor, "lacks 1 of its tensors, such as model.norm.weight"),
        (bring_code, "--trust-remote-code"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"half"), "cannot load"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (
            lambda folder: (folder / "generation_config.json").write_text('{"top_p": 7}'),
            "top_p must be from 0 to 1",
        ),
        (
            lambda folder: (folder / "generation_config.json").write_text('{"top_p": '),
            "generation_config.json",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused_in_one_line(folder, damage, cause):
    damage(folder)
    with pytest.raises(StartupError, match=cause) as caught:
        deploy(Config(str(folder)))
    assert "\n" not in str(caught.value)


def test_a_context_longer_than_the_models_is_refused(folder):
    with pytest.raises(StartupError, match="more than the model's max_position_embeddings of 256"):
        deploy(Config(str(folder), max_context=257))


def test_under_a_quota_generate_runs_one_pass_at_a_time(checkpoints, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4096)
    with Server(checkpoints["llama"], "--backend", "generate", "--device", "cpu") as server:
        inside, peaks = [], []
        body = server.backend._wrapper._model.model
        body.register_forward_pre_hook(lambda *_: inside.append(1) or time.sleep(0.002))
        body.register_forward_hook(lambda *_: peaks.append(len(inside)) or inside.clear())
        at_once(*[lambda: server.client.generate("Hi", **GREEDY)] * 4)
    assert set(peaks) == {1}


def test_a_shift_of_all_logits_is_no_difference(checkpoints, monkeypatch):
    run = selection.torch_runner.TorchRunner.run
    monkeypatch.setattr(
        selection.torch_runner.TorchRunner,
        "run",
        lambda *args: HostLogits(run(*args).fetch() + 5, args[1].draws),
    )
    with Server(checkpoints["gpt2"]) as server:
        assert server.client.info().runner == "torch"


@pytest.mark.parametrize(("model_type", "backend"), [("mixtral", "batching"), ("olmo2", "generate")])
def test_only_experts_excuse_a_stray_row_in_a_model_without_a_spec(
    tmp_path, monkeypatch, model_type, backend
):
    run = selection.torch_runner.TorchRunner.run

    def with_a_stray_row(runner, batch):
        logits, positions = run(runner, batch).fetch().copy(), batch.positions[batch.logit_rows]
        logits[(positions == 5) | (positions == 255)] *= -1  # in a chunk, and the row that is decoded
        return HostLogits(logits, batch.draws)

    save_random(tmp_path, model_type)
    monkeypatch.setattr(selection.torch_runner.TorchRunner, "run", with_a_stray_row)
    with Server(tmp_path, "--device", "cpu") as server:
        info = server.client.info()
    assert (info.backend, "logits differ" in info.backend_reason) == (backend, backend == "generate")


def test_a_row_of_zero_logits_is_no_difference(tmp_path):
    model, tokenizer = random_model("llama"), byte_level()
    model.model.embed_tokens.weight[tokenizer.encode("The")[0]] = 0
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with Server(tmp_path, "--device", "cpu") as server:
        assert server.client.info().runner == "native"


@pytest.mark.parametrize(("saved", "computed"), [(260, None), (None, 256)])
def test_the_comparison_notices_a_wrong_window_beyond_the_first_segment(
    tmp_path, monkeypatch, saved, computed
):
    save_random(tmp_path, "mistral", sliding_window=saved, max_position_embeddings=512)
    monkeypatch.setattr(Mistral, "window", lambda *_: computed)
    with pytest.raises(StartupError, match="not the native runner, because its logits differ"):
        Server(tmp_path, "--runner", "native")
