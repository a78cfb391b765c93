"""The part of --check for a classifier or an embedder.

The server answers all inputs in one call, so that they share batches. The reference then takes them one at a
time from the tokenizer, through transformers' own class and head, with peft's own adapter. Entities
and zero-shot results are also compared with the pipelines'.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import eq
from typing import Any

import numpy as np
import torch

from tokenwire_server.api.pooling import Pooling, TextTemplate, Vector
from tokenwire_server.api.prefill import Pooled, PoolRequest, TextPair
from tokenwire_server.api.request import Envelope, Truncation
from tokenwire_server.decoding.readers import PoolingReader
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.hf.pooling import pipelines
from tokenwire_server.models.tolerances import tolerances
from tokenwire_server.prompts.texts import TextEncoder
from tokenwire_server.serving.adapter_registry import Deployment
from tokenwire_server.serving.prepare.pool import prepare_pooling, sample_input
from tokenwire_server.serving.prepare.pool_inputs import encode_texts

_TEXTS = (
    "Why does bread rise?",
    "Yeast turns sugar into gas, which the dough traps.",
    "Où est ma commande ?",
)
_TEXT_WITH_NAMES = "Dr. Okafor left Siemens in Munich for the University of Lagos."
_CANDIDATES = ("cooking", "travel", "a complaint")


@dataclass(frozen=True)
class PooledAnswers:
    inputs: Sequence[str | TextPair]
    results: list[Pooled]
    template: TextTemplate | None
    zero_shot: Sequence[float]  # the probabilities of _CANDIDATES for the first text, if the model can tell


def ask_pooled(deployment: Deployment, adapter: str, texts: Sequence[str]) -> PooledAnswers:
    preparer = deployment.adapter_registry.preparer(adapter)
    assert preparer.pooling
    pooling = preparer.pooling
    inputs = [sample_input(pooling, text) for text in texts or _TEXTS]
    if pooling.task == "classify" and not texts:
        inputs.append(_TEXT_WITH_NAMES if pooling.classifies_tokens else TextPair(*_TEXTS[:2]))
    request = PoolRequest(Envelope("check"), inputs, Truncation.KEEP_START)
    results = prepare_pooling(preparer, request).wait(deployment.backend)
    zero_shot: Sequence[float] = ()
    # The pipeline knows no template or prompt.
    if pooling.entailment_id is not None and not (
        pooling.template or pooling.default_prompt or pooling.lowers_case
    ):
        request = replace(request, inputs=inputs[:1], candidate_labels=_CANDIDATES)
        zero_shot = prepare_pooling(preparer, request).wait(deployment.backend).items[0].probabilities
    return PooledAnswers(inputs, results.items, pooling.template, zero_shot)


def compare_pooled(
    model: Any, metadata: ModelMetadata, answers: PooledAnswers, precision: str, context: int
) -> list[tuple[str, str, bool]]:
    """The report's lines: a title, a figure, and whether it holds."""
    assert metadata.pooling
    pooling, allowed = replace(metadata.pooling, template=answers.template), tolerances(precision).answer
    # A row for each input, or for each token of each.
    expected = np.vstack([_reference(model, metadata.tokenizer, pooling, x, context) for x in answers.inputs])
    ours = np.vstack([result.values for result in answers.results])
    # A lone score may be near zero, and is then no measure of how far is far.
    lengths = np.maximum(np.linalg.norm(expected, axis=1), 1 if pooling.labels else 1e-12)
    worst = float((np.linalg.norm(ours - expected, axis=1) / lengths).max())
    unit = "tokens" if pooling.classifies_tokens else "inputs"
    figure = f"{worst:.2g} of its length, over {len(ours)} {unit} (allowed {allowed:.2g})"
    lines = [
        (f"worst distance of {'the scores' if pooling.labels else 'a vector'}", figure, worst <= allowed)
    ]
    if len(pooling.labels) > 1:
        gaps = expected.max(axis=1) - expected[np.arange(len(ours)), ours.argmax(axis=1)]
        agreement = f"{int((gaps == 0).sum())} of {len(gaps)} agree"
        lines.append(("labels", agreement, bool((gaps <= allowed * lengths).all())))
    reference = (model, metadata.tokenizer, pooling.labels, context)
    if pooling.classifies_tokens:
        wanted = pipelines.entity_spans(*reference, list(map(str, answers.inputs)))
        found = [
            [(each.label, each.start, each.end) for each in result.entities] for result in answers.results
        ]
        same = sum(map(eq, found, wanted))
        # A near-tie that went the other way changes the entities too, and the line above has judged it.
        has_tie = bool((ours.argmax(axis=1) != expected.argmax(axis=1)).any())
        figure = f"as the pipeline's in {same} of {len(found)} texts"
        lines.append(("entities", figure, same == len(found) or has_tie))
    if answers.zero_shot:
        theirs = pipelines.zero_shot(*reference, str(answers.inputs[0]), _CANDIDATES)
        worst, limit = np.abs(np.subtract(answers.zero_shot, theirs)).max(), allowed * lengths.max()
        lines.append(
            ("zero-shot", f"within {worst:.2g} of the pipeline (allowed {limit:.2g})", bool(worst <= limit))
        )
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
