"""The rows. Sizes of texts are in words."""

from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.features.calls.generation import Batch, Complete, Describe, NextTurn
from benchmarks.features.calls.pooling import Classify, Embed, Entities, Rerank, ZeroShot
from benchmarks.features.calls.reading import Evaluate, PromptLogprobs, Score, Tokenize, TokenizeChat
from benchmarks.features.inputs import picture, text, texts, tools, turns
from benchmarks.features.peers.converted import CTranslate2, OpenVinoEncoder
from benchmarks.features.peers.pipelines import EntityPipeline, ZeroShotPipeline
from benchmarks.features.peers.plain import CHAT_TEMPLATE, Decoder, Pictures
from benchmarks.features.rows import Row, Suite
from benchmarks.random_models import save_random_model

_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CLOSE = 0.002  # for a vector's entries, scores and logprobs in float32
_QUESTION = "Describe this picture."
_TOPICS = ["travel", "work", "the weather", "food", "science"]
_encoder_row = partial(Row, tolerance=_CLOSE, own_inputs=True)


def _bert_classifier(models: Path) -> str:
    """BERT-base under a random head."""
    folder, base = models / "bert-base-classifier", "google-bert/bert-base-uncased"
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_pretrained(base).save_pretrained(folder)
        AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return str(folder)


def _gpt_neox(models: Path) -> str:
    if not ((folder := models / "random-pythia-160m") / "tokenizer.json").exists():
        save_random_model(folder, _SMOL)
    return str(folder)


def _embed(count: int = 1, shortest: int = 5, longest: int = 20) -> Embed:
    return Embed(texts(count, shortest, longest))


def _classify(count: int = 1, shortest: int = 5, longest: int = 20) -> Classify:
    return Classify(texts(count, shortest, longest))


def _rerank(count: int = 4, shortest: int = 5, longest: int = 20) -> Rerank:
    return Rerank(text(5, 10), texts(count, shortest, longest))


def _entities(count: int = 1, shortest: int = 5, longest: int = 20) -> Entities:
    return Entities([f"Ada Okafor wrote from Oslo: {each}" for each in texts(count, shortest, longest)])


def _zero_shot(count: int = 1, labels: int = 2, shortest: int = 5, longest: int = 20) -> ZeroShot:
    return ZeroShot(texts(count, shortest, longest), _TOPICS[:labels])


def _complete(shortest: int = 4, longest: int = 4, new_tokens: int = 4, task: str = "") -> Complete:
    return Complete(task + text(shortest, longest), new_tokens=new_tokens)


def _describe(*sizes: tuple[int, int]) -> Describe:
    return Describe([picture(*size) for size in sizes], _QUESTION, new_tokens=1)


def _score(prompt: int = 20, count: int = 2, words: int = 1) -> Score:
    return Score(text(prompt), [f" {each}" for each in texts(count, words, words)])


def _logprobs(words: int = 20) -> PromptLogprobs:
    return PromptLogprobs(text(words))


def _batch(rows: int = 4) -> Batch:
    return Batch(texts(rows, 10, 30), new_tokens=16)


def _evaluate(rows: int = 4) -> Evaluate:
    return Evaluate([(text(10, 30), f" {text(3, 6)}") for _ in range(rows)], new_tokens=12)


def _chat_row(name: str, turn_count: int, tool_count: int) -> Row:
    earlier, offered = turns(turn_count), tools(tool_count)

    def draw() -> NextTurn:
        return NextTurn([*earlier, {"role": "user", "content": text(12)}], offered, new_tokens=1)

    return Row(name, draw, own_inputs=True)


def _caller_rows(name: str, task: str = "", new_tokens: int = 16) -> list[Row]:
    draw = partial(_complete, 20, 40, new_tokens, task)
    return [
        Row(f"{name}/one", draw, warm_up=_complete),
        # A batch can flip a near-tie, and so change a reply or two.
        Row(f"{name}/16-callers", draw, 2 / 16, calls=16, callers=16, warm_up=_complete),
    ]


SUITES = (
    Suite(
        "sentence-transformers/all-MiniLM-L12-v2",
        "OpenVINO",
        OpenVinoEncoder,
        [
            _encoder_row("embed/one", _embed, repeats=20),
            _encoder_row("embed/256-short", partial(_embed, 256), warm_up=_embed),
            _encoder_row("embed/64-long", partial(_embed, 64, 60, 90), warm_up=_embed),
            _encoder_row("embed/32-callers", _embed, calls=128, callers=32),
        ],
        flags=("--max-context", "256"),
        quantized={"int8": 0.05},
    ),
    Suite(
        _bert_classifier,
        "OpenVINO",
        OpenVinoEncoder,
        [
            _encoder_row("classify/one", _classify, repeats=10),
            _encoder_row("classify/16-long", partial(_classify, 16, 40, 90), warm_up=_classify),
        ],
        quantized={"int8": 0.5},
    ),
    Suite(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "OpenVINO",
        OpenVinoEncoder,
        [
            _encoder_row("rerank/4-short", _rerank, repeats=10),
            _encoder_row("rerank/32-long", partial(_rerank, 32, 50, 150), warm_up=_rerank),
        ],
        quantized={"int8": 1},
    ),
    Suite(
        "dslim/bert-base-NER",
        "transformers",
        EntityPipeline,
        [
            _encoder_row("entities/one", _entities, repeats=10),
            _encoder_row("entities/16-long", partial(_entities, 16, 40, 90), warm_up=_entities),
        ],
    ),
    Suite(
        "facebook/bart-large-mnli",
        "transformers",
        ZeroShotPipeline,
        [
            _encoder_row("zero-shot/one", _zero_shot, repeats=3),
            _encoder_row("zero-shot/3-long", partial(_zero_shot, 3, 5, 30, 60), warm_up=_zero_shot),
        ],
    ),
    Suite(
        "google/flan-t5-small",
        "CTranslate2",
        CTranslate2,
        _caller_rows("flan-t5", "Translate to German: ", new_tokens=32),
    ),
    Suite(
        "facebook/bart-large-cnn",
        "CTranslate2",
        CTranslate2,
        [Row("bart/4-beams", partial(_complete, 200, 200, 40), warm_up=_complete)],
    ),
    Suite(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "transformers",
        Pictures,
        [
            # The processor cuts these into 5 and 9 tiles.
            Row("picture/strip", partial(_describe, (512, 128)), warm_up=_describe),
            Row("picture/photo", partial(_describe, (1024, 512)), warm_up=_describe),
        ],
        flags=("--images", "on"),
    ),
    Suite("openai-community/gpt2", "CTranslate2", CTranslate2, _caller_rows("gpt2")),
    Suite(_gpt_neox, "CTranslate2", CTranslate2, _caller_rows("gpt-neox")),
    Suite(
        _SMOL,
        "transformers",
        Decoder,
        [
            Row("score/2-words", _score, _CLOSE, repeats=3),
            Row("score/16-sentences", partial(_score, 400, 16, 12), _CLOSE, warm_up=_score),
            Row("prompt-logprobs/short", _logprobs, _CLOSE, repeats=3),
            Row("prompt-logprobs/long", partial(_logprobs, 800), _CLOSE, warm_up=_logprobs),
            Row("tokenize/short", lambda: Tokenize(text(20)), repeats=50),
            Row("tokenize/long", lambda: Tokenize(text(6000)), repeats=5),
            Row("tokenize/chat", lambda: TokenizeChat(turns(199), tools(50)), repeats=5),
            Row("batch/4-rows", _batch),
            Row("batch/64-rows", partial(_batch, 64), 2 / 64, warm_up=_batch),
            Row("eval/4-rows", _evaluate, _CLOSE),
            Row("eval/64-rows", partial(_evaluate, 64), _CLOSE, warm_up=_evaluate),
            _chat_row("chat/4-turns", 4, 2),
            _chat_row("chat/200-turns", 200, 50),
            Row("context/8000", partial(_complete, 6850, 6850, 16), warm_up=_complete),
        ],
        flags=("--chat-template", str(CHAT_TEMPLATE)),
    ),
)
