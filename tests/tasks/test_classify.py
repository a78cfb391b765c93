"""Classify on tiny decoders and encoders, against transformers and peft."""

import shlex
import threading
from functools import partial

import peft
import pytest
import torch
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForMultipleChoice,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    XLNetConfig,
)

import tokenwire
from tests.http.clients import CHAT, HELLO, call, serve
from tests.support.devices import PATHS
from tests.support.metrics import scrape
from tests.support.models.scripted import HYBRID
from tests.support.models.tokenizers import EOS, byte_level
from tests.support.processes import run
from tests.support.server import PATIENCE, Server, at_once, wait_until
from tests.tasks.tiny_models import TEXTS, encoder_tokenizer, random_weights, save_classifier_lora, scores_of
from tokenwire_server.api.errors import StartupError
from tokenwire_server.api.request import Request
from tokenwire_server.app import _sample_command
from tokenwire_server.config.reading import read_config
from tokenwire_server.serving.prepare.prefills import _Waves
from tokenwire_server.startup.check.command import run_check
from tokenwire_server.startup.check.pooling import ask_pooled

CONVERSATION = [*HELLO, {"role": "assistant", "content": "Good morning."}]
close = partial(pytest.approx, abs=5e-4)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("base", ["qwen2", "gemma2"])
def test_a_decoder_with_a_lora_and_a_named_one(checkpoints, tmp_path, base, path):
    models = {
        name: save_classifier_lora(tmp_path / (name or "served"), checkpoints[base], seed, pad_token_id=1)
        for seed, name in enumerate(["", "other"])
    }
    tokenizer = byte_level()
    tokenizer.pad_token = EOS
    tokenizer.save_pretrained(tmp_path / "served")
    texts = [*TEXTS, f"It ends in the pad token.{EOS}"]
    inputs = [*map(tokenizer, texts), tokenizer(*TEXTS[:2]), tokenizer.apply_chat_template(CONVERSATION)]
    with serve(
        tmp_path / "served", "--adapter", f"other={tmp_path / 'other'}", "--serve-base", *PATHS[path]
    ) as server:
        info = server.client.info()
        assert (info.task, info.labels) == ("classify", ("LABEL_0", "LABEL_1", "LABEL_2"))
        assert (info.backend, info.runner) == (("padded", "") if path == "generate" else ("batching", path))
        ask = partial(server.client.classify, [*texts, TEXTS[:2], CONVERSATION])
        results = at_once(*(partial(ask, adapter=name) for name in models))
        for model, result in zip(models.values(), results, strict=True):
            for encoded, found in zip(inputs, result.classifications, strict=True):
                expected = torch.tensor(scores_of(model, encoded))
                assert found.scores == close(expected.tolist())
                assert found.probabilities == close(expected.softmax(0).tolist())
                assert found.label == info.labels[expected.argmax()]
        [entry] = call(server, "/classify", {"messages": CONVERSATION, "model": "other"}).json["data"]
        assert entry["probs"] == close(results[1].classifications[-1].probabilities)
        with pytest.raises(tokenwire.NotFoundError, match="the served adapter has changed it"):
            ask(adapter="@base")


@pytest.mark.parametrize(
    ("model_type", "settings", "runner"),
    [
        ("llama", {"num_labels": 1, "pad_token_id": None}, "native"),
        ("gpt2", {"problem_type": "multi_label_classification"}, "torch"),
        ("roberta", {"num_labels": 1, "problem_type": "regression", "type_vocab_size": 2}, "openvino"),
        ("modernbert", {}, ""),
        ("qwen3_5_text", {"num_labels": 1, "head_dim": 16, "num_key_value_heads": 1, **HYBRID}, "native"),
    ],
)
def test_a_merged_model_of_each_kind(tmp_path, model_type, settings, runner):
    model = random_weights(AutoModelForSequenceClassification, model_type, **settings)
    model.save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    with Server(tmp_path) as server:
        context = server.client.info().context_tokens
        assert (server.client.info().runner, context) == (runner, 253 if model_type == "roberta" else 256)
        texts = [*TEXTS, "x" * (context - 1)]
        results = server.client.classify(texts).classifications
    for text, found in zip(texts, results, strict=True):
        expected = torch.tensor(scores_of(model, byte_level()(text)))
        assert found.scores == close(expected.tolist())
        probabilities = {"roberta": expected[:0], "modernbert": expected.softmax(0)}.get(
            model_type, expected.sigmoid()
        )
        assert found.probabilities == close(probabilities.tolist())


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_a_lora_may_give_a_classifier_other_labels(tmp_path, model_type):
    base = tmp_path / "base"
    random_weights(AutoModelForSequenceClassification, model_type, num_labels=2).save_pretrained(base)
    byte_level().save_pretrained(base)
    model = save_classifier_lora(tmp_path / "lora", base, 0, ignore_mismatched_sizes=True)
    with Server(tmp_path / "lora") as server:
        for text, found in zip(TEXTS, server.client.classify(TEXTS).classifications, strict=True):
            assert found.scores == close(scores_of(model, byte_level()(text)))
    model.config.save_pretrained(base)  # three labels, and no adapter to bring their head
    with pytest.raises(StartupError, match=r"has shape \(2,.*config.json needs \(3,"):
        Server(base)


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_a_lora_without_a_head_keeps_its_bases(tmp_path, model_type):
    base = tmp_path / "base"
    random_weights(AutoModelForSequenceClassification, model_type, num_labels=1).save_pretrained(base)
    byte_level().save_pretrained(base)
    model = AutoModelForSequenceClassification.from_pretrained(base, attn_implementation="eager")
    settings = {"target_modules": ["query", "q_proj"], "init_lora_weights": False}
    model.add_adapter(peft.LoraConfig(task_type="SEQ_CLS", **settings))  # as a CrossEncoder does
    model.eval().save_pretrained(tmp_path / "lora")
    with Server(tmp_path / "lora", "--adapter", f"a={tmp_path / 'lora'}") as server:
        for adapter in ("", "a"):
            results = server.client.classify(TEXTS, adapter=adapter).classifications
            for text, found in zip(TEXTS, results, strict=True):
                assert found.scores == close(scores_of(model, byte_level()(text)))


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_a_named_adapter_has_its_own_labels_and_activation(tmp_path, model_type):
    base = tmp_path / "base"
    names = {"id2label": dict(enumerate("abc"))}
    random_weights(AutoModelForSequenceClassification, model_type, **names).save_pretrained(base)
    byte_level().save_pretrained(base)
    own = {"id2label": dict(enumerate("xyz")), "problem_type": "multi_label_classification"}
    tags, plain = (
        save_classifier_lora(tmp_path / "tags", base, 0, **own),
        save_classifier_lora(tmp_path / "plain", base, 1),
    )
    tags.config.save_pretrained(tmp_path / "tags")
    expected = {
        "tags": (list("xyz"), torch.tensor(scores_of(tags, byte_level()("Hi"))).sigmoid()),
        "plain": (list("abc"), torch.tensor(scores_of(plain, byte_level()("Hi"))).softmax(0)),
    }
    for served, named in (("plain", "tags"), ("tags", "plain")):
        with serve(tmp_path / served, "--adapter", tmp_path / named) as server:
            result = server.client.classify(["Hi"], adapter=named)
            reply = call(server, "/classify", {"input": "Hi", "model": named}).json
        labels, probabilities = expected[named]
        assert list(result.labels) == reply["labels"] == labels
        assert result.classifications[0].label == labels[probabilities.argmax()]
        assert result.classifications[0].probabilities == close(probabilities.tolist())


def test_another_kind_of_head_is_not_served_as_a_classifiers(tmp_path):
    model = random_weights(AutoModelForMultipleChoice, "bert", num_labels=1)
    model.save_pretrained(tmp_path)
    encoder_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=f"saved as a {type(model).__name__}, whose head does not label"):
        Server(tmp_path, "--task", "classify")


def test_a_head_that_reads_padding_gets_none(tmp_path):
    config = XLNetConfig(vocab_size=260, d_model=32, n_layer=1, n_head=2, d_inner=64, initializer_range=0.3)
    model = AutoModelForSequenceClassification.from_config(config)
    model.eval().save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    with Server(tmp_path) as server:
        assert "one input at a time" in server.client.info().backend_reason
        for text, found in zip(TEXTS, server.client.classify(TEXTS).classifications, strict=True):
            assert found.scores == close(scores_of(model, byte_level()(text)))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A server of two LoRAs with heads on a masked language model, their peft models and their folder."""
    root = tmp_path_factory.mktemp("encoder")
    random_weights(AutoModelForMaskedLM, "electra", embedding_size=32).save_pretrained(root / "base")
    encoder_tokenizer().save_pretrained(root / "base")
    models = [save_classifier_lora(root / name, root / "base", seed) for seed, name in enumerate("ab")]
    with serve(
        root / "a", "--adapter", f"b={root / 'b'}", "--threads", 1, "--max-running", 8, "--max-queued", 4
    ) as server:
        yield server, models, root


def test_an_encoder_with_loras_truncates_as_its_tokenizer_does(encoder):
    server, models, root = encoder
    long, longer = "The ferry left at seven. " * 6, "Most passengers sit inside. " * 12
    inputs = [("Hi", "there"), (long, longer), (longer, long), ("Hi", longer), (longer, longer), (longer,)]
    for mode, side in (("keep_start", "right"), ("keep_end", "left")):
        tokenizer = AutoTokenizer.from_pretrained(root / "base", truncation_side=side)
        assert 1 in tokenizer("a", "b")["token_type_ids"]
        for adapter, model in zip(("", "b"), models, strict=True):
            asked = [texts if texts[1:] else texts[0] for texts in inputs]
            results = server.client.classify(asked, truncation=mode, adapter=adapter).classifications
            for texts, found in zip(inputs, results, strict=True):
                encoded = tokenizer(*texts, truncation=True, max_length=256)
                assert found.scores == close(scores_of(model, encoded))
                assert found.token_count + found.truncated_tokens == len(tokenizer(*texts)["input_ids"])


def test_an_adapter_loads_in_the_middle_of_anothers_pass(encoder):
    server, models, root = encoder
    entered, loaded = threading.Event(), threading.Event()

    def hold(*_):
        entered.set()
        assert loaded.wait(PATIENCE)

    def load():
        assert entered.wait(PATIENCE)
        try:
            server.adapter_registry.load("c", str(root / "a"))
        finally:
            loaded.set()

    with server.backend._runner_for("b").model.base_model.register_forward_pre_hook(hold):
        during, _ = at_once(partial(server.client.classify, ["Hi"], adapter="b"), load)
    [pooled] = ask_pooled(server.host.deployment, "c", ["Hi"]).results
    server.adapter_registry.unload("c")
    expected = [scores_of(model, encoder_tokenizer()("Hi")) for model in models]
    assert (pooled.values, during.classifications[0].scores) == (close(expected[0]), close(expected[1]))


def test_callers_share_passes_take_turns_and_are_counted(encoder, monkeypatch):
    server, _, _ = encoder
    passes, run, others = [], server.backend._runner_for(None).run, 3

    def noted(token_ids, *rest):
        passes.append([len(ids) for ids in token_ids])
        if len(passes) == 1:
            wait_until(lambda: len([*server.backend._waiting]) >= others)
        return run(token_ids, *rest)

    def newcomer():
        wait_until(lambda: passes)
        with tokenwire.Client(server.address) as client:
            return client.classify(["Hello"])

    def all_at_once(waves, wave, submit=_Waves._submit):
        with server.backend._changed:  # or the first pass may begin with part of a wave
            submit(waves, wave)

    monkeypatch.setattr(_Waves, "_submit", all_at_once)
    monkeypatch.setattr(server.backend._runner_for(None), "run", noted)
    before = scrape(server.http_address)
    results = at_once(partial(server.client.classify, ["Hi"] * 80), *[newcomer] * others)
    assert passes[1].count(len("Hello") + 2) == others, "they waited for the large call, or ran one by one"
    assert max(map(len, passes)) == 8
    name = "tokenwire_prompt_tokens_total"
    assert (
        scrape(server.http_address)[name] - before[name]
        == sum(r.summary.prompt_tokens for r in results)
        == 341
    )


def test_an_input_that_breaks_a_pass_fails_only_its_own_call(encoder, monkeypatch):
    server, _, _ = encoder
    run, passes = server.backend._runner_for(None).run, []

    def fragile(token_ids, *rest):
        passes.append(len(token_ids))
        if len(passes) == 1:
            wait_until(lambda: len([*server.backend._waiting]) == 2)
        if [5, 5, 5] in token_ids:
            raise RuntimeError("a secret")
        return run(token_ids, *rest)

    def later(ids):
        wait_until(lambda: passes)
        try:
            return server.client.classify([ids]).classifications[0].token_count
        except tokenwire.InternalError as error:
            return "secret" in str(error)

    monkeypatch.setattr(server.backend._runner_for(None), "run", fragile)
    results = at_once(
        partial(server.client.classify, ["Hi"]), partial(later, [5, 5, 5]), partial(later, [5, 6])
    )
    assert (results[1:], passes) == ([False, 2], [1, 2, 1, 1])


@pytest.mark.parametrize(
    ("inputs", "field", "problem"),
    [
        ([], "inputs", "is empty"),
        (["a"] * 2049, "inputs", "the limit is 2048"),
        ([("a", "b"), ("a" * 300, "b")], "inputs[1].pair.first", "has 303 tokens, and the model takes 256"),
        ([("a" * 200, "b" * 99)], "inputs[0]", "has 302 tokens, 203 of them without the pair's second text"),
        (["a" * 300], "inputs[0]", "has 302 tokens, and the model takes 256"),
        (["a" * 2**19], "inputs[0]", "bytes, and the limit is 262144"),
        ([[999]], "inputs[0]", "not in the model's vocabulary"),
        (
            [[{"role": "tool", "content": "a"}]],
            "inputs[0].chat.messages[0].tool_call_id",
            "names no open call",
        ),
    ],
)
def test_bad_input_is_named(encoder, inputs, field, problem):
    with pytest.raises(tokenwire.InvalidRequestError, match=problem) as caught:
        encoder[0].client.classify(inputs)
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/classify", {}, "input: is required"),
        ("/classify", {"input": ["a", 1]}, "input[1]: must be a string, a list of two"),
        ("/classify", {"input": ["a", "a" * 300]}, "input[1]: has 302 tokens"),
        ("/classify", {"input": [["a" * 300, "b"]]}, "input[0][0]: has 303 tokens"),
        ("/classify", {"input": "a", "top_k": 1}, "top_k: is not supported"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "has 3 labels, and a reranker one"),
        ("/v1/embeddings", {"input": "a"}, "call Classify"),
        (CHAT, {"messages": HELLO}, "call Classify"),
    ],
)
def test_bad_bodies_are_named(encoder, path, body, message):
    response = call(encoder[0], path, body)
    assert response.status == 400
    assert message in response.message


def test_the_server_describes_itself_as_a_classifier(encoder):
    server, _, _ = encoder
    info = call(server, "/info").json
    assert (info["model_pipeline_tag"], info["max_input_tokens"]) == ("text-classification", 256)
    assert "not batching" not in server.client.info().backend_reason
    sample = _sample_command(server.address, read_config(["--model", "m"], {}), "classify")
    assert "task: classify" in run(*shlex.split(sample)).stdout


def test_generating_is_refused_in_calls_and_in_settings(encoder):
    server, _, root = encoder
    for ask in (server.client.generate, partial(server.client.score, candidates=["a"])):
        with pytest.raises(tokenwire.TokenwireError, match=r"FAILED_PRECONDITION.*call Classify"):
            ask("Hi")
    with pytest.raises(StartupError, match="--strip is for a model that generates"):
        Server(root / "a", "--strip")
    with pytest.raises(StartupError, match=r"lacks \d+ of its tensors, such as classifier"):
        Server(root / "base", "--task", "classify")


@pytest.mark.parametrize("flags", [[], ["--quantize", "nf4"], ["--quantize", "int8", "--dtype", "bfloat16"]])
def test_check_passes_and_finds_a_lost_adapter(checkpoints, tmp_path, capsys, monkeypatch, flags):
    save_classifier_lora(tmp_path, checkpoints["llama"], 0)
    config = read_config(["--check", "--model", str(tmp_path), *flags], {})
    assert run_check(config)
    assert "native runner" in capsys.readouterr().out
    monkeypatch.setattr("tokenwire_server.serving.prepare.prefills.Request", _without_adapter)
    assert not run_check(config)
    assert "FAIL  worst distance of the scores" in capsys.readouterr().out


def _without_adapter(**fields):
    return Request(**fields | {"adapter": None})
