"""The devices and the dtype that a model gets, on cards that the tests describe."""

import logging
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, modeling_utils

from tests.gpu.support import raising
from tests.support.devices import DEVICE, REAL_GPU
from tests.support.engines import backend_for
from tests.support.models.checkpoints import random_model
from tests.support.models.families import random_family_model
from tests.support.models.reference import Reference
from tests.support.models.tokenizers import byte_level
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config
from tokenwire_server.hf import checkpoint, placed
from tokenwire_server.hf import saved as saved_models
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.models import gpu, placement

H100_BYTES = 81000 * 2**20
QWEN3_32B = {
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def cards(monkeypatch, tmp_path):
    """Makes torch see cards of these capabilities, on a machine with no device files."""

    def install(*capabilities, usable=True):
        monkeypatch.setattr(placement, "_DEVICE_FILES", tmp_path)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: usable and bool(capabilities))
        monkeypatch.setattr(
            torch.cuda, "get_device_capability", lambda device: capabilities[device.index or 0]
        )

    return install


@pytest.mark.parametrize(("count", "expected"), [(0, "cpu"), (1, "cuda:0"), (4, "auto")])
def test_auto_uses_every_gpu(cards, caplog, count, expected):
    cards(*[(9, 0)] * count)
    assert placement.device_map("auto") == expected
    assert not caplog.text
    with pytest.raises(StartupError, match=f"torch finds {count} CUDA devices$"):
        placement.device_map(f"cuda:{count}")


@pytest.mark.parametrize("counted", [1, 0], ids=["an old driver", "no driver library"])
@pytest.mark.parametrize(
    ("cuda", "cause"), [("13.0", "driver 580 or newer.* LD_LIBRARY_PATH"), (None, "torch has no CUDA")]
)
def test_a_card_that_torch_cannot_use_is_named(cards, monkeypatch, tmp_path, caplog, counted, cuda, cause):
    cards(*[(9, 0)] * counted, usable=False)
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert placement.device_map("auto") == "cpu"
    with pytest.raises(StartupError, match=cause) as refusal:
        placement.device_map("cuda")
    assert f"serving on the CPU, since {str(refusal.value).partition('; ')[2]}" in caplog.text


def test_a_card_that_is_hidden_or_not_asked_for_is_not_missed(cards, monkeypatch, tmp_path, caplog):
    cards()
    (tmp_path / "nvidia0").touch()
    assert placement.device_map("cpu") == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert placement.device_map("auto") == "cpu"
    assert not caplog.text


@pytest.mark.parametrize(
    ("free", "settings", "expected"),
    [
        (H100_BYTES, {}, "cuda:0"),
        (H100_BYTES, {"max_context": 131072}, "auto"),
        (H100_BYTES, {"kv_cache_bytes": 30 * 10**9}, "auto"),
        (68 * 10**9, {}, "auto"),
        (2 * H100_BYTES, {"max_context": 131072}, "cuda:0"),
    ],
)
def test_a_32b_model_is_spread_only_if_one_card_cannot_hold_its_cache(
    cards, monkeypatch, tmp_path, free, settings, expected
):
    def note_options(*_, device_map, dtype, **__):
        raise StartupError(f"{device_map} {dtype}")

    AutoConfig.for_model("qwen3", **QWEN3_32B).save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    cards((9, 0), (9, 0))
    monkeypatch.setattr(gpu, "free_bytes", lambda device: free)
    monkeypatch.setattr(checkpoint, "open_directly", raising("the file is empty"))
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", note_options)
    with pytest.raises(StartupError, match=f"{expected} auto"):
        Checkpoint(Config(str(tmp_path), **settings))


@pytest.mark.parametrize("saved", [torch.float32, torch.float16, torch.bfloat16])
def test_no_card_changes_the_type_that_is_loaded(cards, saved):
    cards((7, 5), (8, 0))
    assert {placement.load_dtype("auto", saved, devices) for devices in ("cuda", "cuda:1", "auto")} == {
        "auto"
    }
    assert placement.load_dtype("float32", saved, "cuda:1") == torch.float32


@pytest.mark.parametrize("saved", ["float32", "float16"])
@pytest.mark.parametrize("path", [("--runner", "torch"), ("--backend", "generate")], ids=str)
def test_a_model_is_served_as_saved(tmp_path, caplog, saved, path):
    caplog.set_level(logging.INFO)
    random_model("llama").to(getattr(torch, saved)).save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    with backend_for(tmp_path, *path, "--gpu-kernels", "off", "--max-context", 32) as backend:
        assert backend.started.execution.dtype == saved
    assert ("float16 is faster" in caplog.text) == (saved == "float32")


@pytest.mark.parametrize(
    ("saved", "gain", "flag", "served"),
    [
        (torch.bfloat16, 1, "auto", "float16"),
        (torch.float16, 1, "auto", "float16"),
        (torch.bfloat16, 1000, "auto", "bfloat16"),
        (torch.float16, 1000, "auto", "float32"),
        (torch.bfloat16, 1, "bfloat16", "bfloat16"),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["reader", "bridge", "without a spec"])
def test_a_t4_computes_in_float16_unless_that_would_overflow(
    monkeypatch, tmp_path, kind, saved, gain, flag, served
):
    if kind == "bridge":
        monkeypatch.setattr(checkpoint, "open_directly", raising("an unknown layout"))
    model = random_model("cohere" if kind == "without a spec" else "llama")
    mlp = model.model.layers[0].mlp
    for layer in (mlp.up_proj, mlp.down_proj):
        layer.weight.data *= gain
    model.to(saved).save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    monkeypatch.setattr(gpu, "is_ampere_or_newer", lambda device: False)
    with backend_for(tmp_path, "--runner", "torch", "--dtype", flag, "--max-context", 32) as backend:
        assert (backend.started.execution.runner, backend.started.execution.dtype) == ("torch", served)
        answer = Reference(tmp_path).answer({"prompt": "Hi"})
        reply = backend.submit(answer.prompt_ids, max_new_tokens=1)()
    assert reply.logprobs[0].logprob == pytest.approx(answer.logprobs[0], abs=0.1)


def test_nf4_is_advised_only_where_it_would_help():
    def error_for(model):
        model.hf_device_map = {"model": 0, "lm_head": "cpu"}
        with pytest.raises(StartupError, match="does not fit in GPU memory") as refusal:
            placed.check_not_offloaded(model)
        return str(refusal.value)

    dense = random_model("llama")
    assert error_for(dense).endswith(", or --dtype bfloat16, or --quantize nf4")
    assert error_for(random_family_model("qwen3_moe", num_experts=32)).endswith("in 16 bits on a GPU")
    dense.config.quantization_config = {"load_in_4bit": True}
    assert "nf4" not in error_for(dense)


def test_transformers_reserves_no_one_block_for_all_weights(checkpoints, monkeypatch):
    monkeypatch.setattr(modeling_utils, "caching_allocator_warmup", warm_up := raising("one block"))
    with pytest.raises(RuntimeError, match="one block"):
        AutoModelForCausalLM.from_pretrained(checkpoints["llama"], device_map=DEVICE)
    Checkpoint(Config(str(checkpoints["llama"]), backend="generate", device=DEVICE))
    assert modeling_utils.caching_allocator_warmup is warm_up


@pytest.mark.skipif(REAL_GPU, reason="it stands a CPU in for each card")
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_model_that_no_one_card_holds_is_sharded_or_else_spread(
    checkpoints, rank_threads, monkeypatch, caplog, ranks
):
    """Three cards cannot share the heads."""
    plan, load = saved_models._plan, checkpoint.load_model

    def on_device(saved, *more):
        return load(replace(saved, plan=replace(saved.plan, devices="cpu")), *more)

    def needing_all(loader, model_config, config):
        own = plan(loader, model_config, replace(config, device="cpu"))
        return replace(own, devices="auto") if config.device == "auto" else own

    monkeypatch.setattr(saved_models, "_plan", needing_all)
    monkeypatch.setattr(checkpoint, "load_model", on_device)
    monkeypatch.setattr(checkpoint, "_FIRST_CARD", "cpu")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: ranks)
    flags = ("--device", "auto", "--gpu-kernels", "off", "--max-context", 32)
    with backend_for(checkpoints["llama"], *flags) as backend:
        assert ("in 2 ranks" in backend.reason, "cards take turns" in caplog.text) == (ranks == 2, ranks == 3)
