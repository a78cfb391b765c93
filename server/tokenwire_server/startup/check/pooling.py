"""The part of --check for a classifier or an embedder.

The server answers all inputs in one call, so that they share batches. The reference then takes them one at a
time from the tokenizer, through transformers' own class and head, with peft's own adapter.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tokenwire_server.api.pooling import Pooling, TextTemplate, Vector
from tokenwire_server.api.prefill import Pooled, PoolRequest, TextPair
from tokenwire_server.api.request import Envelope, Truncation
from tokenwire_server.decoding.readers import PoolingReader
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.models.tolerances import tolerances
from tokenwire_server.prompts.texts import TextEncoder
from tokenwire_server.serving.adapter_registry import Deployment
from tokenwire_server.serving.prepare.pool import encode_texts, prepare_pooling, sample_input

_TEXTS = (
    "Why does bread rise?",
    "Yeast turns sugar into gas, which the dough traps.",
    "Où est ma commande ?",
)


@dataclass(frozen=True)
class PooledAnswers:
    inputs: Sequence[str | TextPair]
    results: list[Pooled]
    template: TextTemplate | None


def ask_pooled(deployment: Deployment, adapter: str, texts: Sequence[str]) -> PooledAnswers:
    preparer = deployment.adapter_registry.preparer(adapter)
    assert preparer.pooling
    inputs = [sample_input(preparer.pooling, text) for text in texts or _TEXTS]
    if deployment.info.task == "classify" and not texts:
        inputs.append(TextPair(*_TEXTS[:2]))
    request = PoolRequest(Envelope("check"), inputs, Truncation.KEEP_START)
    results = prepare_pooling(preparer, request).wait(deployment.backend)
    return PooledAnswers(inputs, results.items, preparer.pooling.template)


def compare_pooled(
    model: Any, metadata: ModelMetadata, answers: PooledAnswers, precision: str, context: int
) -> list[tuple[str, str, bool]]:
    """The report's lines: a title, a figure, and whether it holds."""
    assert metadata.pooling
    pooling, allowed = replace(metadata.pooling, template=answers.template), tolerances(precision).answer
    expected = np.stack([_reference(model, metadata.tokenizer, pooling, x, context) for x in answers.inputs])
    ours = np.stack([result.values for result in answers.results])
    # A lone score may be near zero, and is then no measure of how far is far.
    lengths = np.maximum(np.linalg.norm(expected, axis=1), 1 if pooling.labels else 1e-12)
    worst = float((np.linalg.norm(ours - expected, axis=1) / lengths).max())
    figure = f"{worst:.2g} of its length, over {len(ours)} inputs (allowed {allowed:.2g})"
    lines = [
        (f"worst distance of {'the scores' if pooling.labels else 'a vector'}", figure, worst <= allowed)
    ]
    if len(pooling.labels) > 1:
        gaps = expected.max(axis=1) - expected[np.arange(len(ours)), ours.argmax(axis=1)]
        agreement = f"{int((gaps == 0).sum())} of {len(gaps)} agree"
        lines.append(("labels", agreement, bool((gaps <= allowed * lengths).all())))
    return lines


def _reference(model: Any, tokenizer: Any, pooling: Pooling, source: str | TextPair, context: int) -> Vector:
    prompt = pooling.prompts.get(pooling.default_prompt, "")
    texts = [source] if isinstance(source, str) else [source.first, source.second]
    if pooling.template and len(texts) in pooling.template.takes:
        encoded = encode_texts(TextEncoder(tokenizer), pooling, prompt, texts, context, Truncation.KEEP_START)
        inputs = {"input_ids": torch.tensor([encoded.token_ids], device=model.device)}
    else:
        texts[0] = prompt + texts[0]
        if pooling.lowers_case:
            texts = [text.lower() for text in texts]
        inputs = tokenizer(*texts, truncation=True, max_length=context, return_tensors="pt").to(model.device)
    with torch.inference_mode():
        output = model(**inputs)
    rows: Vector = (output.logits if pooling.labels else output[0])[0].float().cpu().numpy()
    if pooling.labels and not pooling.reads_logits:
        return rows
    skipped = 0 if pooling.pools_prompt else TextEncoder(tokenizer).prompt_length(prompt)
    reader = PoolingReader(pooling, len(rows), skipped)
    reader.read(rows[reader.first_row :], reader.first_row)
    return reader.result()
