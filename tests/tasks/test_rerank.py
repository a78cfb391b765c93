"""Tiny rerankers of each kind, against CrossEncoder's own scores."""

import json

import peft
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.http.clients import call, serve
from tests.support.devices import PATHS
from tests.support.server import Server
from tests.tasks.tiny_models import TEXTS, encoder_tokenizer, random_weights
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.reading import read_config
from tokenwire_server.startup.check.command import run_check

QUERY, DOCUMENTS = "Who fed the gulls?", [*TEXTS, "", "too long " * 40]


def template(text=""):
    """Like Qwen3-Reranker's, it picks its messages by role and leaves out any other."""
    parts = (
        f"{role}: {{% for m in messages if m.role == '{role}' %}}{{{{ m.content{text} }}}}{{% endfor %}}\n"
        for role in ("system", "query", "document")
    )
    return "".join(parts) + "{% if add_generation_prompt %}Think. {% endif %}Relevant?"


def save_base(folder, loader, model_type, chat_template, **settings):
    random_weights(loader, model_type, **settings).save_pretrained(folder)
    tokenizer = encoder_tokenizer()
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return str(folder)


def causal_reranker(base, false_id):
    options = {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    options["model_kwargs"] = {"attn_implementation": "eager"}
    modules = [Transformer(base, transformer_task="text-generation", **options), LogitScore(70, false_id)]
    return CrossEncoder(modules=modules, device="cpu", prompts={"q": "Judge."}, default_prompt_name="q")


def assert_ranks_as(server, reference, **fields):
    body = {"query": QUERY, "documents": DOCUMENTS, "truncation": "keep_start", **fields}
    ours = {
        each["index"]: each["relevance_score"] for each in call(server, "/v1/rerank", body).json["results"]
    }
    expected = reference.predict([(QUERY, document) for document in DOCUMENTS], batch_size=1)
    assert ours == pytest.approx(dict(enumerate(expected.tolist())), abs=1e-4)


@pytest.mark.parametrize("path", PATHS)
def test_a_causal_reranker_and_its_lora(tmp_path, path):
    shape = {"num_key_value_heads": 1, "head_dim": 16, "final_logit_softcapping": 2.0}
    base = save_base(tmp_path / "base", AutoModelForCausalLM, "gemma2", template(), **shape)
    model, tuned = causal_reranker(base, 80), causal_reranker(base, None)
    model.save(str(tmp_path / "model"), create_model_card=False)
    torch.manual_seed(0)
    tuned.add_adapter(
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    )
    tuned.activation_fn = torch.nn.Identity()
    tuned.save(str(tmp_path / "tuned"), create_model_card=False)
    flags = ["--adapter", str(tmp_path / "tuned"), *PATHS[path]]
    with serve(tmp_path / "model", *flags) as server:
        assert server.client.info().runner == path.replace("generate", "")
        assert_ranks_as(server, model)
        assert_ranks_as(server, tuned, model="tuned")
        assert "is one text, which the model's template" in call(server, "/classify", {"input": "a"}).message
    if path == "native":
        assert run_check(read_config(["--check", "--model", str(tmp_path / "model"), *flags], {}))


@pytest.mark.parametrize("saved_by", ["transformers", "CrossEncoder"])
@pytest.mark.parametrize("text", ["", "[0]['text'] if m.content[0]['type'] == 'text'"])
def test_a_pair_goes_into_the_template_of_a_query_and_a_document(tmp_path, saved_by, text):
    folder = save_base(
        tmp_path / "a", AutoModelForSequenceClassification, "llama", template(text), num_labels=1
    )
    model = CrossEncoder(folder, device="cpu")
    if saved_by == "CrossEncoder":
        model.save(folder := str(tmp_path / "b"), create_model_card=False)
    with serve(folder) as server:
        assert_ranks_as(server, model)


def test_an_encoder_scores_an_empty_document_and_names_a_long_query(tmp_path):
    base = save_base(tmp_path / "base", AutoModelForSequenceClassification, "bert", None, num_labels=1)
    model = CrossEncoder(base, device="cpu", prompts={"q": "Judge: "}, default_prompt_name="q")
    model.save(str(folder := tmp_path / "model"), create_model_card=False)
    with serve(folder) as server:
        body = {"query": QUERY, "documents": DOCUMENTS}
        assert call(server, "/v1/rerank", body).message.startswith("documents[5]: has 388 tokens")
        for size, cause in ((300, "has 310 tokens"), (2**19, "bytes, and the limit")):
            message = call(server, "/v1/rerank", body | {"query": "a" * size}).message
            assert (message.partition(":")[0], cause in message) == ("query", True)
        assert_ranks_as(server, model)
    settings = folder / "config_sentence_transformers.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"activation_fn": "torch.nn.Tanh"}))
    with pytest.raises(StartupError, match="the activation Tanh"):
        Server(folder)
