"""Encoders on OpenVINO, against transformers and peft, and their ways back to the padded backend."""

import os
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModel, BitsAndBytesConfig

import tokenwire
from tests.support.models.encoders import save_encoder, worst_distance
from tests.support.server import Server
from tests.tasks.tiny_models import TEXTS, random_weights, save_classifier_lora
from tokenwire_server.hf.pooling.encoders import FAMILIES, read_encoder
from tokenwire_server.models.weights.bnb import bitsandbytes
from tokenwire_server.runners.encoder import openvino_graph
from tokenwire_server.runners.encoder.openvino import OpenVinoEncoder
from tokenwire_server.runners.encoder.plain import TorchEncoder
from tokenwire_server.startup import encoders


@pytest.mark.parametrize(
    ("model_type", "task"),
    [*((name, "classify") for name in FAMILIES), ("bert", "embed"), ("mpnet", "embed")],
)
def test_each_family_equals_transformers(tmp_path, model_type, task):
    model = save_encoder(tmp_path, model_type, task)
    with Server(tmp_path, "--task", task) as server:
        info = server.client.info()
        assert (info.backend, info.runner) == ("encoder", "openvino")
        assert worst_distance(server, model, task, [*TEXTS, "x" * (info.context_tokens - 2)]) < 1e-4


def test_a_served_dora_is_merged_and_a_named_lora_falls_back(tmp_path):
    base = tmp_path / "base"
    save_encoder(base, "bert", "classify", num_labels=3)
    named = save_classifier_lora(tmp_path / "named", base, 1)
    settings = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["value", "dense"], use_dora=True)
    served = peft.get_peft_model(type(named.get_base_model()).from_pretrained(base), settings).eval()
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, served.parameters()):
            parameter.add_(0.1 * torch.randn_like(parameter))
    served.save_pretrained(tmp_path / "served")
    with Server(tmp_path / "served", "--adapter", f"named={tmp_path / 'named'}") as server:
        assert server.client.info().backend_reason == (
            "unpadded on OpenVINO, which matches transformers; "
            "named adapters run on transformers' own class, in padded batches"
        )
        assert worst_distance(server, served, "classify") < 1e-4
        assert worst_distance(server, named, "classify", adapter="named") < 1e-4


def test_int8_is_near_and_no_input_changes_anothers_result(tmp_path):
    model = save_encoder(tmp_path, "bert", "embed")
    with Server(tmp_path, "--task", "embed", "--quantize", "int8") as server:
        info = server.client.info()
        assert (info.runner, info.quantization) == ("openvino", "int8")
        assert 1e-4 < worst_distance(server, model, "embed") < 0.05
        same_length = ["Good.", "Bad!!"]
        alone, together = (server.client.embed(texts).vectors for texts in (same_length[:1], same_length))
        np.testing.assert_allclose(alone[0], together[0], atol=1e-5)


@pytest.mark.parametrize("is_named", [False, True])
def test_int8_takes_an_adapters_head_of_two_layers(tmp_path, is_named):
    base, folder = tmp_path / "base", tmp_path / "adapter"
    save_encoder(base, "roberta", "classify", num_labels=3)
    model = save_classifier_lora(folder, base, 1)
    arguments = [base, "--adapter", f"named={folder}"] if is_named else [folder]
    with Server(*arguments, "--quantize", "int8") as server:
        assert server.client.info().runner == "openvino"
        # Without VNNI it is 0.053.
        assert worst_distance(server, model, "classify", adapter="named" * is_named) < 0.07


def test_an_encoder_that_was_saved_in_8_bits_falls_back_and_says_why(tmp_path):
    model = save_encoder(tmp_path, "bert", "embed")
    bitsandbytes()
    eight_bits = BitsAndBytesConfig(load_in_8bit=True)
    AutoModel.from_pretrained(tmp_path, quantization_config=eight_bits, device_map="cpu").save_pretrained(
        tmp_path
    )
    with Server(tmp_path, "--task", "embed", "--quantize", "int8") as server:
        assert "saved as int8, and it needs the unquantized ones" in server.client.info().backend_reason
        assert worst_distance(server, model, "embed") < 0.05


def test_bfloat16_is_near(tmp_path):
    model = save_encoder(tmp_path, "bert", "embed")
    with Server(tmp_path, "--task", "embed", "--dtype", "bfloat16") as server:
        assert server.client.info().runner == "openvino"
        assert 1e-4 < worst_distance(server, model, "embed") < 0.05


@pytest.mark.parametrize(
    ("settings", "flags", "cause"),
    [
        ({"hidden_act": "silu"}, [], "the activation silu is not supported"),
        ({}, ["--backend", "generate"], "--backend asks for it"),
        ({}, [], "it differs from transformers by"),
    ],
)
def test_the_padded_backend_takes_over_and_says_why(tmp_path, monkeypatch, settings, flags, cause):
    monkeypatch.setattr(openvino_graph, "_MASKED", np.float32(0))
    model = save_encoder(tmp_path, "bert", "classify", **settings)
    with Server(tmp_path, *flags) as server:
        info = server.client.info()
        assert (info.backend, info.runner) == ("padded", "")
        assert cause in info.backend_reason
        assert worst_distance(server, model, "classify") < 1e-4


@pytest.mark.parametrize("lengths", [[2, 3, 4], [5, 30, 40, 9], [5, 9, 90]])
def test_a_nan_stays_in_its_input_and_the_rest_equal_plain_torch(monkeypatch, lengths):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model = random_weights(AutoModel, "bert")
    model.embeddings.word_embeddings.weight[11] = torch.nan
    encoder = read_encoder(model, None, False)
    token_ids, type_ids = [[10 + n] * size for n, size in enumerate(lengths)], [[0, 1]] * len(lengths)
    runner = OpenVinoEncoder(encoder, torch.float32, None)
    ours, plain = (each.run(token_ids, type_ids) for each in (runner, TorchEncoder(encoder)))
    runner.run([[5] * size for size in lengths], type_ids)  # which must leave those results alone
    for index, (found, expected) in enumerate(zip(ours, plain, strict=True)):
        assert np.isnan(found).any() == (index == 1)
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert runner.passes([4] * 60 + [400] * 6 + [4000]) == [*map(range, [0, 60, 65, 66], [60, 65, 66, 67])]


def test_a_token_type_without_an_embedding_fails_its_call(tmp_path):
    save_encoder(tmp_path, "roberta", "classify", type_vocab_size=1)
    with Server(tmp_path) as server:
        assert server.client.info().runner == "openvino"
        with pytest.raises(tokenwire.InternalError):
            server.client.classify([("a pair has", "two types")])


def test_little_free_memory_leaves_the_padded_backend(tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "available_memory", lambda: 2**16)
    save_encoder(tmp_path, "bert", "classify")
    with Server(tmp_path) as server:
        info = server.client.info()
        assert (info.backend, "of free memory" in info.backend_reason) == ("padded", True)


def test_no_telemetry_is_imported_and_int8_does_not_saturate_without_vnni(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('the telemetry was imported')")
    code = f"import {openvino_graph.__name__} as o; print(o._largest_code())"
    variables = {"ONEDNN_MAX_CPU_ISA": "AVX2", "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    assert int(printed) == (63 if os.uname().machine == "x86_64" else 127)
