"""Zero-shot classification, as transformers' pipeline does it: does a text entail each label's hypothesis?"""

from collections.abc import Callable
from string import Formatter

import numpy as np

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_ZERO_SHOT_PAIRS, check_size, shortened
from tokenwire_server.api.pooling import Pooling, Vector, sigmoid, softmax
from tokenwire_server.api.prefill import Pooled, PoolRequest, TextPair, check_count
from tokenwire_server.serving.prepare.generate import RequestPreparer
from tokenwire_server.serving.prepare.pool_inputs import InputEncoder
from tokenwire_server.serving.prepare.prefills import Prefills, collected

_TEMPLATE = "This example is {}."
_MAX_LABEL_BYTES = 4096  # a label may be a description


def prepare_zero_shot(
    preparer: RequestPreparer, pooling: Pooling, request: PoolRequest, is_over: Callable[[], bool]
) -> Prefills[Pooled]:
    if (entailment := pooling.entailment_id) is None:  # the pipeline would guess, and take the last label
        raise InvalidRequestError(
            "candidate_labels",
            'needs a model with the label "entailment" in its id2label, and this one has '
            + shortened(", ".join(pooling.labels), 200),
        )
    texts, labels = request.texts("zero-shot classification"), list(request.candidate_labels or ())
    check_count("candidate_labels", len(labels))
    check_size("inputs", len(texts) * len(labels), MAX_ZERO_SHOT_PAIRS, "pairs of a text and a label")
    for index, label in enumerate(labels):
        check_size(f"candidate_labels[{index}]", len(label.encode()), _MAX_LABEL_BYTES, "bytes")
    template = _checked(request.hypothesis_template or _TEMPLATE)
    encoder = InputEncoder(preparer, pooling, request)
    pairs = (
        encoder.prefill(index, TextPair(text, template.format(label)))
        for index, text in enumerate(texts)
        for label in labels
    )
    inputs = collected("inputs", pairs, lambda each: len(each.encoded.token_ids), is_over)

    def result(values: list[Vector], start: int) -> Pooled:
        own = slice(start, start + len(labels))
        logits, encoded = np.stack(values[own]), [each.encoded for each in inputs[own]]
        scores = logits[:, entailment]
        if request.multi_label or len(labels) == 1:
            probabilities = sigmoid(scores - logits[:, -1 if entailment == 0 else 0])  # against contradiction
        else:
            probabilities = softmax(scores)
        return Pooled(
            scores,
            token_count=sum(len(each.token_ids) for each in encoded),
            truncated_tokens=sum(each.truncated_tokens for each in encoded),
            label=labels[int(probabilities.argmax())],
            probabilities=probabilities.tolist(),
            labels=labels,
        )

    def finish(values: list[Vector]) -> list[Pooled]:
        return [result(values, start) for start in range(0, len(values), len(labels))]

    # An HTTP reply repeats the labels for each text.
    value_count = len(inputs) * (pooling.width + 2) + len(texts) * sum(map(len, labels)) // 16
    return Prefills(preparer, request.envelope, inputs, finish, value_count, [*encoder.overridden])


def _checked(template: str) -> str:
    """A template that is safe to format. Other fields could read attributes, or pad to any width."""
    check_size("hypothesis_template", len(template.encode()), _MAX_LABEL_BYTES, "bytes")
    try:
        fields = [(name, spec, how) for _, name, spec, how in Formatter().parse(template) if name is not None]
    except ValueError:
        fields = []
    if fields not in ([("", "", None)], [("0", "", None)]):
        raise InvalidRequestError("hypothesis_template", "must have one {} for the label, and no other brace")
    return template
