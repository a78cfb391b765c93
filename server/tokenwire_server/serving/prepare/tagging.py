"""Prepares a token classifier's call: a prefill of each window of each text, whose rows give entities."""

from collections.abc import Callable
from itertools import groupby

import numpy as np

from tokenwire_server.api.pooling import Pooling, Vector
from tokenwire_server.api.prefill import Pooled, PoolRequest
from tokenwire_server.decoding.entities import EntityFinder, without_overlaps
from tokenwire_server.serving.prepare.generate import RequestPreparer
from tokenwire_server.serving.prepare.pool_inputs import InputEncoder
from tokenwire_server.serving.prepare.prefills import Prefills, collected

_ENTITY_VALUES = 7  # any token may be an entity, with that many fields


def prepare_tagging(
    preparer: RequestPreparer, pooling: Pooling, request: PoolRequest, is_over: Callable[[], bool]
) -> Prefills[Pooled]:
    texts, encoder = request.texts("token classification"), InputEncoder(preparer, pooling, request)
    tokenized = (
        (index, *each)
        for index, text in enumerate(texts)
        for each in encoder.windows(index, text, request.stride)
    )
    owners, inputs, windows = zip(
        *collected("inputs", tokenized, lambda each: len(each[1].encoded.token_ids), is_over), strict=True
    )
    ignored = ["O"] if request.ignore_labels is None else request.ignore_labels
    finder = EntityFinder(
        preparer.prompts.texts.tokenizer, pooling.labels, request.aggregation or "simple", ignored
    )

    def result(text: str, own: list[int], values: list[Vector]) -> Pooled:
        entities = []
        for window, rows in ((windows[n], values[n]) for n in own):
            entities += finder.find(text, window.encoded.token_ids, rows, window.first, window.spans)
        rows = np.concatenate([values[n] for n in own])
        return Pooled(
            rows,
            token_count=len(rows),
            truncated_tokens=windows[own[0]].encoded.truncated_tokens,
            labels=pooling.labels,
            entities=without_overlaps(entities) if len(own) > 1 else entities,
        )

    def finish(values: list[Vector]) -> list[Pooled]:
        by_text = groupby(range(len(values)), owners.__getitem__)
        return [result(texts[index], list(own), values) for index, own in by_text]

    # The scores stay in arrays, where they take a small part of what a value in a reply does.
    value_count = sum(len(each.encoded.token_ids) for each in inputs) * (_ENTITY_VALUES + pooling.width // 4)
    return Prefills(preparer, request.envelope, inputs, finish, value_count, [*encoder.overridden])
