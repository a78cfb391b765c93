"""ReloadModel: what each version serves, what is kept, and what is refused."""

import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

import tokenwire
from tests.http.clients import COMPLETIONS, call, serve
from tests.support.devices import PATHS
from tests.support.models.checkpoints import save_random
from tests.support.models.fine_tunes import load
from tests.support.models.reference import INPUTS, Reference
from tests.support.models.runs import reload_flags, save_run, save_step
from tests.support.models.tokenizers import byte_level
from tests.support.server import PATIENCE, wait_until
from tests.tasks.tiny_models import random_weights, scores_of
from tokenwire_server.api.errors import StartupError
from tokenwire_server.serving.service import Service
from tokenwire_server.startup import succession
from tokenwire_server.startup.deployment import deploy

LONG = INPUTS[3]  # several cache blocks


@pytest.fixture
def run(checkpoints, tmp_path):
    return save_run(checkpoints["llama"], tmp_path)


def reloadable(model, root, *flags, **options):
    return serve(model, *reload_flags(root), *flags, admin_key="admin-secret", **options)


def ask(server, **options):
    return server.client.generate(**LONG, max_new_tokens=12, top_logprobs=0, **options)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def engine_count(server):
    return len(server._app.engines._processes)


@pytest.mark.parametrize(("name", "path"), [*(("llama", path) for path in PATHS), ("hybrid", "auto")])
def test_a_begun_request_keeps_its_weights_and_a_new_one_does_not_wait(checkpoints, tmp_path, name, path):
    old, new = save_run(checkpoints[name], tmp_path)
    with reloadable(old, tmp_path, *PATHS.get(path, [])) as server, ThreadPoolExecutor(1) as pool:
        before = ask(server)
        with server.steps(hold_at=3) as steps:
            begun = pool.submit(ask, server)
            steps.wait_until_held()
            reloaded = server.client.reload(new.name)
            after = ask(server)
            assert not begun.done()
        Reference(old).answer(LONG).check(begun.result())
        Reference(new).answer(LONG).check(after)
        assert after.summary.usage.cached_prompt_tokens == 0
        assert begun.result().summary.fingerprint == before.summary.fingerprint != reloaded.fingerprint
        assert after.summary.fingerprint == server.client.info().fingerprint == reloaded.fingerprint
        wait_until(lambda: engine_count(server) == 1)
        assert server.client.reload(old.name).fingerprint == before.summary.fingerprint


def test_preempted_and_queued_requests_finish_on_the_old_weights(run, tmp_path):
    old, new = run
    flags = ["--kv-cache-bytes", "128KiB", "--max-running", 3, "--max-context", 128, "--speculation", "off"]
    with reloadable(old, tmp_path, *flags) as server, ThreadPoolExecutor(4) as pool:
        generate = partial(server.client.generate, "Hello", max_new_tokens=120, ignore_eos=True)
        expected, backend = generate().token_ids, server.backend
        with server.steps(hold_at=1) as steps:
            begun = [pool.submit(generate) for _ in range(4)]
            wait_until(lambda: steps.submitted == 4)
            server.client.reload(new.name)
        assert [each.result().token_ids for each in begun] == [expected] * 4
        assert backend.stats.preemptions
        assert generate().token_ids != expected


def test_all_choices_of_a_call_get_one_version(run, tmp_path, monkeypatch):
    old, new = run
    start, reloaded, started = Service._start, threading.Event(), []

    async def start_late(self, *arguments):
        started.append(None)
        while len(started) > 1 and not reloaded.is_set():
            await asyncio.sleep(0.005)
        return await start(self, *arguments)

    with reloadable(old, tmp_path) as server, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(Service, "_start", start_late)
        reply = pool.submit(call, server, COMPLETIONS, {**LONG, "n": 2, "temperature": 0, "max_tokens": 12})
        wait_until(lambda: len(started) == 2)
        server.client.reload(new.name)
        reloaded.set()
        texts = [choice["text"] for choice in reply.result().json["choices"]]
    assert texts == [Reference(old).answer(LONG).text] * 2


def test_a_stuck_old_backend_does_not_block_the_next_reload(run, tmp_path):
    old, new = run
    with reloadable(old, tmp_path) as server, server.steps(hold_at=1) as steps:
        stream = server.client.stream("Hello")
        steps.wait_until_held()
        server.client.reload(new.name)
        server._app.engines._stuck_seconds = 0
        with pytest.raises(tokenwire.UnavailableError):
            list(stream)
        assert server.client.reload(old.name)
        assert server.client.health("liveness")


def test_adapters_move_to_the_new_weights_unless_their_files_changed(run, fine_tunes, tmp_path):
    old, new = run
    lora = shutil.copytree(fine_tunes["lora"].folder, tmp_path / "lora")
    flags = [f"--adapter={name}={fine_tunes['lora'].folder}" for name in ("flag", "gone")]
    expected = Reference(new, peft.PeftModel.from_pretrained(load(new), lora)).answer(LONG)
    with reloadable(old, tmp_path, *flags) as server:
        loaded = server.client.load_adapter("shop", "lora")
        server.client.unload_adapter("gone")
        assert server.client.reload(new.name).adapters == ("flag", "shop")
        for name in ("flag", "shop"):
            expected.check(ask(server, adapter=name))
        assert all(each.version > loaded.version for each in server.client.list_adapters().adapters)

        edit(lora / "adapter_config.json", lora_alpha=1)
        with pytest.raises(tokenwire.InvalidRequestError, match=r"'shop' cannot be kept.*files have changed"):
            server.client.reload(old.name)
        expected.check(ask(server, adapter="shop"))


def test_an_adapter_of_rollouts_moves_too(run, fine_tunes, tmp_path):
    (old, new), lora = run, fine_tunes["lora"].folder
    with reloadable(old, tmp_path, "--rollouts", lora) as server:
        assert call(server, "/v1/load_lora_adapter", {"lora_name": "policy", "lora_path": "."}).status == 200
        assert server.client.reload(new.name).adapters == ("policy",)


def test_what_differs_beside_the_weights_is_used_and_named(run, tmp_path):
    old, new = run
    (new / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    edit(new / "generation_config.json", max_new_tokens=3)
    edit(new / "config.json", use_cache=False)
    with reloadable(old, tmp_path) as server:
        assert server.client.reload(new.name).changed == ("chat template", "generation config")
        messages = [{"role": "user", "content": "Hi"}]
        assert server.client.tokenize(messages=messages).rendered_prompt == "Q: Hi"
        assert len(server.client.generate(messages=messages, ignore_eos=True).token_ids) == 3
        assert call(server, COMPLETIONS, {"model": str(old), "prompt": "Hi"}).status == 200


def test_a_reload_serves_what_a_start_would_with_the_same_flags(run, checkpoints, tmp_path):
    old, new = run
    flags = ["--quantize", "int8", "--draft-model", checkpoints["llama"]]
    with serve(new, *flags) as fresh:
        expected = ask(fresh)
    with reloadable(old, tmp_path, *flags) as server:
        assert server.client.reload(new.name).fingerprint == expected.summary.fingerprint
        assert (ask(server).logprobs, server.client.info().quantization) == (expected.logprobs, "int8")


def test_a_classifier(tmp_path):
    base = tmp_path / "base"
    random_weights(AutoModelForSequenceClassification, "bert", num_labels=3).save_pretrained(base)
    (tokenizer := byte_level()).save_pretrained(base)
    new = save_step(base, tmp_path / "new", 1)
    expected = scores_of(AutoModelForSequenceClassification.from_pretrained(new), tokenizer("Hello"))
    with reloadable(base, tmp_path) as server:
        server.client.reload("new")
        (result,) = server.client.classify(["Hello"]).classifications
        assert list(result.scores) == pytest.approx(expected, abs=5e-4)


def another_shape(folder):
    save_random(folder, "llama", intermediate_size=96)


def another_vocabulary(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


def diverged(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"] = torch.full_like(tensors["model.norm.weight"], torch.nan)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def shards_elsewhere(folder):
    (folder / "model.safetensors").unlink()
    index = {"weight_map": {"lm_head.weight": "../checkpoint-10/model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_a_checkpoint_that_cannot_be_served_changes_nothing(run, fine_tunes, tmp_path):
    old, new = run
    invalid, denied = tokenwire.InvalidRequestError, tokenwire.PermissionDeniedError
    cases = [
        (another_shape, invalid, r"gate_proj.weight is \(96, 64\), and the served model's is \(128, 64\)"),
        (another_vocabulary, invalid, "another vocabulary"),
        (cut_short, invalid, "cannot load"),
        (diverged, invalid, "not the native runner"),
        (lambda folder: edit(folder / "config.json", max_position_embeddings=64), invalid, "from 256 to 64"),
        (lambda folder: (folder / "config.json").unlink(), invalid, "name one checkpoint"),
        (partial(shutil.copytree, fine_tunes["lora"].folder, dirs_exist_ok=True), invalid, "is an adapter"),
        (shards_elsewhere, denied, "outside its own folder"),
        (lambda folder: (folder / "link").symlink_to(fine_tunes["lora"].folder), denied, "outside every"),
    ]
    with reloadable(old, tmp_path) as server:
        before = ask(server)
        for number, (spoil, error, message) in enumerate(cases):
            spoil(folder := shutil.copytree(new, tmp_path / f"case-{number}"))
            with pytest.raises(error, match=message):
                server.client.reload(folder)
        after = ask(server)
        assert (after.logprobs, after.summary.fingerprint) == (before.logprobs, before.summary.fingerprint)
        wait_until(lambda: engine_count(server) == 1)


def test_what_cannot_fit_or_could_run_code_is_refused_before_any_load(run, tmp_path, monkeypatch):
    (old, new), loads = run, []
    counted = partial(reloadable, old, tmp_path, deploy=lambda config: loads.append(None) or deploy(config))
    with (
        counted("--trust-remote-code") as server,
        pytest.raises(tokenwire.PermissionDeniedError, match="code"),
    ):
        server.client.reload(new.name)
    monkeypatch.setattr(succession, "available_memory", lambda: 2**20)
    with counted() as server, pytest.raises(tokenwire.TokenwireError, match="is free on the host") as caught:
        server.client.reload(new.name)
    assert (caught.value.code, len(loads)) == ("FAILED_PRECONDITION", 2)


def test_a_reload_that_times_out_changes_nothing(run, tmp_path):
    (old, new), released = run, threading.Event()

    def never_ready(config):
        if config.predecessor:
            released.wait(PATIENCE)
            raise StartupError("too late")
        return deploy(config)

    with reloadable(old, tmp_path, deploy=never_ready) as server:
        before = server.client.info().fingerprint
        with pytest.raises(tokenwire.DeadlineExceededError):
            server.client.reload(new.name, timeout=0.5)
        wait_until(lambda: engine_count(server) == 1)
        released.set()
        assert server.client.info().fingerprint == before


def test_an_adapter_that_is_loaded_during_a_reload_reaches_the_new_model(run, fine_tunes, tmp_path):
    (old, new), released = run, threading.Event()
    shutil.copytree(fine_tunes["lora"].folder, tmp_path / "lora")

    def slow(config):
        assert not config.predecessor or released.wait(PATIENCE)
        return deploy(config)

    with reloadable(old, tmp_path, deploy=slow) as server, ThreadPoolExecutor(2) as pool:
        reloading = pool.submit(server.client.reload, new.name)
        wait_until(lambda: engine_count(server) == 2)
        loading = pool.submit(server.client.load_adapter, "shop", "lora")
        wait_until(lambda: len(server._app._calls._open) == 2)
        released.set()
        assert reloading.result()
        assert loading.result()
        assert server.client.info().adapters == ("shop",)
