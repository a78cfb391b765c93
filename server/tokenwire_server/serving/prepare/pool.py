"""Prepares a Classify or an Embed call: a prefill of each input, whose hidden states are pooled."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tokenwire_server.api.limits import check_range
from tokenwire_server.api.pooling import Activation, Pooling, Vector, normalized, sigmoid, softmax
from tokenwire_server.api.prefill import Pooled, PoolRequest, TextPair
from tokenwire_server.serving.prepare.generate import RequestPreparer
from tokenwire_server.serving.prepare.pool_inputs import InputEncoder
from tokenwire_server.serving.prepare.prefills import Prefills, collected
from tokenwire_server.serving.prepare.tagging import prepare_tagging
from tokenwire_server.serving.prepare.zero_shot import prepare_zero_shot

_ACTIVATIONS = {"softmax": softmax, "sigmoid": sigmoid}
_ZERO_SHOT_FIELDS = ("candidate_labels", "hypothesis_template", "multi_label")


def prepare_pooling(
    preparer: RequestPreparer, request: PoolRequest, is_over: Callable[[], bool] = lambda: False
) -> Prefills[Pooled]:
    pooling = preparer.pooling
    assert pooling
    if pooling.classifies_tokens:
        unused = (*_ZERO_SHOT_FIELDS, "activation", "max_text_tokens")
        request.refuse(unused, "is for a model that labels whole texts, and this one labels each token")
        return prepare_tagging(preparer, pooling, request, is_over)
    request.refuse(("aggregation", "ignore_labels", "stride"), "is for a model that labels each token")
    if request.candidate_labels is not None:
        request.refuse(["activation"], "cannot go with candidate_labels; use multi_label")
        return prepare_zero_shot(preparer, pooling, request, is_over)
    request.refuse(_ZERO_SHOT_FIELDS, "needs candidate_labels")
    if request.dimensions is not None:
        check_range("dimensions", request.dimensions, 1, pooling.width)
    if request.normalize is not None:
        pooling = _with_normalizing(pooling, request.normalize)
    encoder = InputEncoder(preparer, pooling, request)
    tokenized = (encoder.prefill(index, source) for index, source in enumerate(request.inputs))
    inputs = collected("inputs", tokenized, lambda each: len(each.encoded.token_ids), is_over)
    if pooling.labels:
        result_of = partial(_classified, pooling, request.activation or pooling.activation)
    else:
        result_of = partial(_cut, pooling, request.dimensions)

    def finish(values: list[Vector]) -> list[Pooled]:
        return [
            result_of(Pooled(vector, len(each.encoded.token_ids), each.encoded.truncated_tokens))
            for vector, each in zip(values, inputs, strict=True)
        ]

    value_count = len(inputs) * (pooling.width + len(pooling.labels))
    return Prefills(preparer, request.envelope, inputs, finish, value_count, [*encoder.overridden])


def sample_input(pooling: Pooling, text: str) -> str | TextPair:
    """The text in a form that the model takes."""
    return TextPair("Why?", text) if pooling.takes_only_pairs else text


def _with_normalizing(pooling: Pooling, is_wanted: bool) -> Pooling:
    steps = list(pooling.steps)
    if is_wanted:
        steps.append(normalized)
    elif pooling.is_normalized:
        del steps[max(n for n, step in enumerate(steps) if step is normalized)]
    return replace(pooling, steps=steps, is_normalized=is_wanted)


def _classified(pooling: Pooling, activation: Activation, result: Pooled) -> Pooled:
    scores = result.values
    return replace(
        result,
        label=pooling.labels[int(scores.argmax())],
        probabilities=[] if activation == "none" else _ACTIVATIONS[activation](scores).tolist(),
        labels=pooling.labels,
        relevance=float((scores if pooling.ranks_by_raw_score else sigmoid(scores))[0]),
    )


def _cut(pooling: Pooling, dimensions: int | None, result: Pooled) -> Pooled:
    if dimensions is None:
        return result
    values = result.values[:dimensions]
    return replace(result, values=normalized(values) if pooling.is_normalized else values)
