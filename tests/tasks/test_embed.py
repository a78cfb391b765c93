"""Embed on tiny folders that sentence-transformers has saved, against its own vectors."""

import json

import numpy as np
import peft
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import AutoModel

import tokenwire
from tests.http.clients import call
from tests.support.devices import PATHS
from tests.support.models.tokenizers import byte_level
from tests.support.server import Server
from tests.tasks.tiny_models import PAD_ID, TEXTS, encoder_tokenizer, random_weights
from tokenwire_server.api.errors import StartupError
from tokenwire_server.api.pooling import POOLING_MODES
from tokenwire_server.config.reading import read_config
from tokenwire_server.startup.check.command import run_check

PROMPTS = {"query": "Find: ", "document": "Text: "}


def build(folder, model_type, *modules, settings=None, **options):
    random_weights(AutoModel, model_type, **settings or {}).save_pretrained(folder / "base")
    tokenizer = encoder_tokenizer() if model_type == "bert" else byte_level(chat_template=None)
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(PAD_ID)
    tokenizer.save_pretrained(folder / "base")
    modules = [Transformer(str(folder / "base"), max_seq_length=200), *modules]
    return SentenceTransformer(modules=modules, device="cpu", **options).eval()


def saved(model, folder):
    model.save(str(folder), create_model_card=False)
    return folder


def assert_equal(server, model, texts=TEXTS, adapter=None, **options):
    ours = server.client.embed(texts, truncation="keep_start", adapter=adapter, **options).vectors
    np.testing.assert_allclose(ours, model.encode(texts, **options), atol=2e-4, rtol=1e-4)


def with_lora(model, seed):
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        task_type="FEATURE_EXTRACTION", r=4, target_modules="all-linear", init_lora_weights=False
    )
    model.add_adapter(config)
    return model.eval()


@pytest.mark.parametrize(("model_type", "path"), [("bert", "generate"), *(("llama", path) for path in PATHS)])
def test_every_pooling_mode_with_prompts_that_are_left_out(tmp_path, model_type, path):
    pooling = Pooling(32, POOLING_MODES, include_prompt=False)
    model = build(tmp_path, model_type, pooling, prompts=PROMPTS, default_prompt_name="document")
    with Server(saved(model, tmp_path / "model"), *PATHS[path]) as server:
        info = server.client.info()
        assert (info.task, info.embedding_dimensions, info.context_tokens) == ("embed", 6 * 32, 200)
        assert (info.embedding_prompts, info.runner) == (PROMPTS, path.replace("generate", ""))
        for _ in range(2):  # the second time, a decoder has their blocks in its cache
            assert_equal(server, model, [*TEXTS, "too long " * 30])
        assert_equal(server, model, prompt_name="query")
        bare = server.client.embed(TEXTS, prompt_name="").vectors
        np.testing.assert_allclose(bare, model.encode(TEXTS, prompt=""), atol=2e-4, rtol=1e-4)
        with pytest.raises(tokenwire.InvalidRequestError, match="no prompt 'q'; the model has"):
            server.client.embed(TEXTS, prompt_name="q")


@pytest.mark.parametrize(("model_type", "runner"), [("bert", "openvino"), ("qwen3", "native")])
def test_loras_with_dense_layers_and_fewer_dimensions(tmp_path, model_type, runner, capsys):
    settings = {"num_key_value_heads": 1, "head_dim": 16} if model_type == "qwen3" else {}
    models = [
        with_lora(
            build(
                tmp_path, model_type, Pooling(32, "lasttoken"), Dense(32, 24), Normalize(), settings=settings
            ),
            seed,
        )
        for seed in range(2)
    ]
    flags = ["--adapter", f"other={saved(models[1], tmp_path / 'other')}"]
    with Server(saved(models[0], tmp_path / "model"), *flags) as server:
        assert server.client.info().runner == runner
        assert_equal(server, models[0])
        assert_equal(server, models[1], adapter="other")
        expected = models[0].encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
        np.testing.assert_allclose(server.client.embed(TEXTS, dimensions=8).vectors, expected, atol=2e-4)
        with pytest.raises(tokenwire.InvalidRequestError, match="dimensions: must be from 1 to 24"):
            server.client.embed(TEXTS, dimensions=25)
    assert run_check(read_config(["--check", "--model", str(tmp_path / "model"), *flags], {}))
    assert capsys.readouterr().out.count("ok    worst distance of a vector") == 2


def test_a_decoder_that_looks_both_ways_is_not_run_as_a_causal_one(tmp_path):
    settings = {"use_bidirectional_attention": True, "num_key_value_heads": 1, "head_dim": 16}
    model = build(tmp_path, "gemma3_text", Pooling(32), settings=settings)
    with Server(saved(model, tmp_path / "model")) as server:
        assert server.client.info().backend == "padded"
        assert_equal(server, model)


def test_a_language_model_embeds_only_when_it_is_told_to(checkpoints):
    model = AutoModel.from_pretrained(checkpoints["llama"])
    with Server(checkpoints["llama"], "--task", "embed") as server, torch.inference_mode():
        for text, vector in zip(TEXTS, server.client.embed(TEXTS).vectors, strict=True):
            expected = model(**byte_level()(text, return_tensors="pt")).last_hidden_state[0, -1]
            np.testing.assert_allclose(vector, expected, atol=5e-4)


def test_a_call_needs_its_key_and_room_for_its_reply(tmp_path, monkeypatch):
    folder = saved(build(tmp_path, "bert", Pooling(32), Dense(32, 1024)), tmp_path / "model")
    (tmp_path / "keys").write_text("a-key")
    flags = ["--max-buffer-bytes", "128MiB", "--api-key-file", tmp_path / "keys"]
    with Server(folder, *flags, api_key="a-key") as server, tokenwire.Client(server.address) as stranger:
        assert len(server.client.embed(["Hi"] * 200).vectors) == 200
        monkeypatch.setattr(server.backend, "submit", None)  # each is refused before any work
        with pytest.raises(tokenwire.UnauthenticatedError):
            stranger.embed("Hi")
        with pytest.raises(tokenwire.InvalidRequestError, match="the reply would take more than"):
            server.client.embed(["Hi"] * 2048)
        monkeypatch.setattr("tokenwire_server.serving.prepare.prefills.MAX_INPUT_TOKENS", 10)
        with pytest.raises(tokenwire.InvalidRequestError, match="inputs: has 12 tokens or more in all"):
            server.client.embed(["Hi"] * 9)


def test_what_would_change_the_vectors_stops_the_start(tmp_path):
    folder = saved(build(tmp_path, "bert", Pooling(32), LayerNorm(32)), tmp_path / "model")
    with pytest.raises(StartupError, match="with a LayerNorm module, which is not supported"):
        Server(folder)
    for name, settings, cause in [
        ("bert", {"tokenizer_args": {"do_lower_case": False}}, "do_lower_case in its transformer's"),
        ("bert", {"config_kwargs": {"is_causal": False}}, "is_causal in its transformer's config_kwargs"),
        ("bert", {"transformer_task": "fill-mask"}, "a transformer for fill-mask"),
        ("roberta", {"tokenizer_name_or_path": "other"}, "the setting tokenizer_name_or_path"),
    ]:
        (folder / "sentence_bert_config.json").unlink(missing_ok=True)
        (folder / f"sentence_{name}_config.json").write_text(json.dumps(settings))
        with pytest.raises(StartupError, match=cause):
            Server(folder)


def test_a_length_in_tokenizer_args_holds_and_an_empty_text_has_a_vector(tmp_path):
    folder = saved(build(tmp_path, "bert", Pooling(32)), tmp_path / "model")
    settings = {"max_seq_length": 200, "tokenizer_args": {"model_max_length": 9}}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    with Server(folder) as server:
        assert_equal(server, SentenceTransformer(str(folder), device="cpu"), [*TEXTS, ""])


def test_a_chat_template_goes_around_each_text(tmp_path):
    random_weights(AutoModel, "llama").save_pretrained(tmp_path / "base")
    tokenizer = byte_level()
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(PAD_ID)
    tokenizer.save_pretrained(tmp_path / "base")
    modules = [Transformer(str(tmp_path / "base")), Pooling(32, include_prompt=False)]
    model = SentenceTransformer(modules=modules, device="cpu", prompts=PROMPTS).eval()
    assert "message" in model[0].modality_config
    with Server(saved(model, tmp_path / "model")) as server:
        assert_equal(server, model, [*TEXTS, "too long " * 40])
        assert_equal(server, model, prompt_name="query")


def test_openais_token_ids_are_refused_with_the_way_out(tmp_path):
    folder = saved(build(tmp_path, "bert", Pooling(32)), tmp_path / "model")
    with Server(folder, "--http-listen", "127.0.0.1:0") as server:
        for ids, message in (
            ([[9906, 1917]], "check_embedding_ctx_length=False"),
            ([5, 6], "input: must be text"),
        ):
            response = call(server, "/v1/embeddings", {"input": ids})
            assert (response.status, message in response.message) == (400, True)
