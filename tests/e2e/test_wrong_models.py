"""Folders that are not quite a text generator: each is served rightly, or refused by its cause."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForSequenceClassification, ViTConfig, XGLMConfig, XGLMForCausalLM

from tests.support.models.checkpoints import save_random
from tests.support.models.fine_tunes import FineTune
from tests.support.models.reference import STORY, Reference
from tests.support.models.tokenizers import byte_level
from tests.support.runners import loaded_by_transformers
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.models.files import formats


@pytest.fixture
def model(checkpoints, tmp_path):
    return shutil.copytree(checkpoints["llama"], tmp_path / "model")


def edit_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def edit_tensors(folder, edit):
    (path,) = folder.glob("*.safetensors")
    save_file(edit(load_file(path)), path, {"format": "pt"})


def refusal(*arguments):
    with pytest.raises(StartupError) as caught:
        Server(*arguments)
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 350
    return str(caught.value)


def assert_serves(fine_tune, *arguments):
    with Server(*arguments, "--backend", "generate") as server:
        fine_tune.check(server.client.generate)


def test_a_classifier_never_generates_whatever_its_config_calls_it(checkpoints, tmp_path):
    # With tied embeddings, no tensor of a language model is missing.
    folder = shutil.copytree(checkpoints["qwen2"], tmp_path / "model")
    AutoModelForSequenceClassification.from_pretrained(folder).save_pretrained(folder)
    assert "saved as a Qwen2ForSequenceClassification, which does not generate" in refusal(
        folder, "--task", "generate"
    )
    edit_config(folder, architectures=["Qwen2ForCausalLM"])
    assert "does not use, such as score.weight" in refusal(folder)


def test_layers_that_the_config_leaves_out_are_an_error(model):
    edit_config(model, num_hidden_layers=1)
    assert "9 tensors that LlamaForCausalLM does not use, such as model.layers.1." in refusal(model)


def test_harmless_leftovers_load(fine_tunes, model):
    leftovers = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.2.eh_proj.weight",
        "mtp.fc.weight",
        "v_head.summary.weight",
        "vision_tower.patch_conv.weight",
    ]
    edit_tensors(model, lambda tensors: tensors | {name: torch.ones(1) for name in leftovers})
    edit_config(model, num_nextn_predict_layers=1)
    assert_serves(fine_tunes["llama"], model)


@pytest.mark.parametrize("prefix", ["model.", ""])
def test_a_saved_copy_of_a_computed_buffer_is_passed_over(tmp_path, prefix):
    config = XGLMConfig(vocab_size=260, d_model=32, ffn_dim=32, num_layers=1, attention_heads=2)
    saved = XGLMForCausalLM(config).eval()
    saved.save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    buffer = {"model.embed_positions.weights": torch.zeros_like(saved.model.embed_positions.weights)}
    edit_tensors(
        tmp_path, lambda old: {prefix + n.removeprefix("model."): t for n, t in (old | buffer).items()}
    )
    loaded = loaded_by_transformers(tmp_path, dtype="float32")
    token_ids = torch.tensor([[50, 60, 70]])
    torch.testing.assert_close(loaded(token_ids).logits, saved(token_ids).logits)


def test_a_copy_of_a_tied_head_loads(fine_tunes, tmp_path):
    folder = shutil.copytree(fine_tunes["qwen2"].folder, tmp_path / "model")
    edit_tensors(folder, lambda saved: saved | {"lm_head.weight": saved["model.embed_tokens.weight"].clone()})
    assert_serves(fine_tunes["qwen2"], folder)


def test_an_embedding_model_is_named(model):
    AutoModel.from_pretrained(model).save_pretrained(model)
    assert "was saved as a LlamaModel, without a head" in refusal(model)
    (model / "modules.json").write_text(
        '[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]'
    )
    assert "is a sentence-transformers embedding model" in refusal(model, "--task", "generate")


def test_a_model_of_another_kind_is_named(tmp_path):
    ViTConfig().save_pretrained(tmp_path)
    assert "is a vit model, which does not generate text" in refusal(tmp_path)


@pytest.mark.parametrize("name", ["llama", "lora", "qwen2_5_vl"])
def test_the_prefix_of_torch_compile_is_dropped(fine_tunes, families, tmp_path, name):
    fine_tune = (families if name == "qwen2_5_vl" else fine_tunes)[name]
    folder = shutil.copytree(fine_tune.folder, tmp_path / "model")
    edit_tensors(folder, lambda tensors: {f"_orig_mod.{name}": t for name, t in tensors.items()})
    assert_serves(fine_tune, folder)


def test_another_prefix_is_named(model):
    edit_tensors(model, lambda tensors: {f"module.{name}": tensor for name, tensor in tensors.items()})
    assert "the extra prefix 'module.'" in refusal(model)


def test_gguf_is_named_as_a_file_or_in_a_folder(model, tmp_path):
    file = (model / "model.safetensors").rename(model / "q4_k_m.gguf")
    messages = {refusal(file), refusal(model)}
    (model / "config.json").unlink()
    (message,) = messages | {refusal(model)}
    assert "is in the GGUF format" in message
    assert "--quantize" in message


def test_a_gguf_file_beside_the_weights_does_no_harm(fine_tunes, model):
    (model / "q4_k_m.gguf").touch()
    assert_serves(fine_tunes["llama"], model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            {"quantization_config": {"quant_method": "gptq", "bits": 8}},
            "gptq, which needs `pip install gptqmodel`",
        ),
        ({"quantization": {"group_size": 64, "bits": 4}}, "in the MLX format"),
        ({"quantization_config": {"quant_method": "modelopt"}}, "in ModelOpt's format"),
        ({"quantization_config": {"quant_algo": "FP8"}}, "in ModelOpt's format"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "which is quantized with aqlm"),
    ],
)
def test_a_quantization_that_cannot_be_loaded_is_named(model, monkeypatch, config, message):
    monkeypatch.setattr(formats, "find_spec", lambda package: package == "optimum")
    edit_config(model, **config)
    assert message in refusal(model)


def test_scales_that_nothing_reads_are_never_called_leftovers(model):
    edit_tensors(model, lambda saved: saved | {"model.layers.0.mlp.up_proj.weight_scale": torch.ones(1)})
    assert "up_proj.weight_scale, of a quantization that transformers cannot read" in refusal(model)
    (model / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert "in ModelOpt's format" in refusal(model)


def test_an_mlx_lm_adapter_is_named(model, tmp_path):
    (adapter := tmp_path / "adapters").mkdir()
    settings = {"model": str(model), "fine_tune_type": "lora", "lora_parameters": {"rank": 8}}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    for message in (refusal(adapter), refusal(model, f"--adapter=a={adapter}", "--backend", "generate")):
        assert "is an mlx-lm adapter" in message
        assert "mlx_lm.fuse" in message


def test_an_adapter_whose_base_came_from_a_random_svd_is_refused(fine_tunes, tmp_path):
    folder = shutil.copytree(fine_tunes["pissa"].folder, tmp_path / "adapter")
    path = folder / "adapter_config.json"
    path.write_text(path.read_text().replace('"pissa"', '"pissa_niter_4"'))
    assert "pissa_niter_4 changed the base in a way that peft cannot repeat" in refusal(folder)


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_rope_scaling_extends_the_context(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    save_random(tmp_path, "llama", max_position_embeddings=64, rope_parameters=rope)
    case = {"prompt": STORY * 2}
    assert_serves(
        FineTune(tmp_path, [Reference(tmp_path).answer(case)], [case]), tmp_path, "--max-context", 256
    )
    assert "of 64, which its rope scaling extends to 256" in refusal(tmp_path, "--max-context", 257)


@pytest.mark.parametrize("inner", ["sft", "checkpoint-10/sft"])
def test_an_adapter_in_a_subfolder_takes_the_tuned_template_above_it(fine_tunes, tmp_path, caplog, inner):
    caplog.set_level(logging.INFO)
    adapter = shutil.copytree(fine_tunes["lora"].folder, tmp_path / inner)
    if "checkpoint" in inner:
        (adapter.parent / "trainer_state.json").write_text("{}")
    byte_level(chat_template="tuned: {{ messages[0].content }}").save_pretrained(tmp_path)
    with Server(adapter, f"--adapter=a={adapter}", "--backend", "generate") as server:
        for name in ("", "a"):
            reply = server.client.tokenize(messages=[{"role": "user", "content": "Hi"}], adapter=name)
            assert reply.rendered_prompt == "tuned: Hi"
    base = fine_tunes["llama"].folder
    parts = f"weights from {base}, tokenizer from {tmp_path}, chat template from {tmp_path}, "
    assert caplog.text.count(f"{parts}generation_config from {base}") == 2


@pytest.mark.parametrize(
    "content",
    ["{% for part in m.content %}{{ part.text }}{% endfor %}", "{{ m.content[0].text + '' }}"],
    ids=["drops a string", "raises on a string"],
)
def test_a_template_that_wants_parts_gets_them(model, content):
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: " + content + ";{% endfor %}"
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    with Server(model, "--backend", "generate") as server:
        assert server.client.tokenize(messages=messages).rendered_prompt == "system: Be brief.;user: Hi;"
