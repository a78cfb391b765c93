"""Prepares a Classify or an Embed call: a prefill of each input, whose hidden states are pooled."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import ContextLengthError, InvalidRequestError
from tokenwire_server.api.limits import check_range, check_size, shortened
from tokenwire_server.api.pooling import Pooling, Vector, normalized
from tokenwire_server.api.prefill import Pooled, PoolRequest, TextPair
from tokenwire_server.api.request import Input, Options, TokenIds, Truncation
from tokenwire_server.decoding.readers import PoolingReader
from tokenwire_server.prompts.texts import Encoded, TextEncoder
from tokenwire_server.serving.prepare.generate import RequestPreparer
from tokenwire_server.serving.prepare.prefills import Prefill, Prefills, collected


def prepare_pooling(
    preparer: RequestPreparer, request: PoolRequest, is_over: Callable[[], bool] = lambda: False
) -> Prefills[Pooled]:
    pooling = preparer.pooling
    assert pooling
    if request.dimensions is not None:
        check_range("dimensions", request.dimensions, 1, pooling.width)
    encoder = _InputEncoder(preparer, pooling, request)
    tokenized = (encoder.prefill(index, source) for index, source in enumerate(request.inputs))
    inputs = collected("inputs", tokenized, lambda each: len(each.encoded.token_ids), is_over)
    result_of = (
        partial(_classified, pooling) if pooling.labels else partial(_cut, pooling, request.dimensions)
    )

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


def encode_texts(
    encoder: TextEncoder, pooling: Pooling, prompt: str, texts: Sequence[str], budget: int, mode: Truncation
) -> Encoded:
    if (template := pooling.template) and (template.is_required or len(texts) in template.takes):
        return encoder.encode_in(template, prompt, texts, budget, mode)
    texts = [prompt + texts[0], *texts[1:]]
    if pooling.lowers_case:
        texts = [text.lower() for text in texts]
    # Only truncation needs the prompt's length.
    protected = 0 if mode is Truncation.REFUSE else encoder.prompt_length(prompt)
    return encoder.encode(texts, budget, mode, protected)


class _InputEncoder:
    """Tokenizes the inputs of one request, and fits each to the context."""

    def __init__(self, preparer: RequestPreparer, pooling: Pooling, request: PoolRequest) -> None:
        self._preparer, self._pooling = preparer, pooling
        self._context = preparer.execution.context_tokens
        requested, overridden = Options(truncation=request.truncation).without(preparer.fixed)
        self._truncation = requested.truncation or preparer.default_truncation
        self.overridden = dict.fromkeys(overridden)
        self._names_prompt = bool(request.prompt_name)
        name = pooling.default_prompt if request.prompt_name is None else request.prompt_name
        if name and name not in pooling.prompts:
            known = ", ".join(pooling.prompts) or "none"
            raise InvalidRequestError(
                "prompt_name", f"there is no prompt {shortened(name, 64)!r}; the model has {known}"
            )
        self._prompt = pooling.prompts.get(name, "")
        self._prompt_length = preparer.prompts.texts.prompt_length(self._prompt)

    def prefill(self, index: int, source: Input | TextPair) -> Prefill:
        field = f"inputs[{index}]"
        try:
            encoded = self._encode(source)
        except InvalidRequestError as error:
            inner = f".{error.field}" if error.field.startswith(("chat", "pair")) else ""
            raise type(error)(field + inner, error.problem) from None
        if (length := len(encoded.token_ids)) > self._context:
            raise self._too_long(field, source, encoded)
        if (pad_id := self._pooling.pad_id) is not None:  # no token of a decoder depends on a later one
            length = next((n + 1 for n in reversed(range(length)) if encoded.token_ids[n] != pad_id), 1)
            encoded = replace(
                encoded, token_ids=encoded.token_ids[:length], type_ids=encoded.type_ids[:length]
            )
        skipped = 0 if self._pooling.pools_prompt or isinstance(source, TokenIds) else self._prompt_length
        if skipped >= length:
            raise InvalidRequestError(field, "has no token beyond those of its prompt")
        return Prefill(encoded, PoolingReader(self._pooling, length, skipped))

    def _too_long(self, field: str, source: Input | TextPair, encoded: Encoded) -> ContextLengthError:
        length, limit = len(encoded.token_ids), f"and the model takes {self._context}"
        if encoded.truncated_tokens:
            return ContextLengthError(field, f"cannot be cut below {length} tokens, {limit}")
        size = f"{length} tokens"
        if isinstance(source, TextPair):
            first = len(self._encode(replace(source, second="")).token_ids)
            if first >= self._context:
                field, size = f"{field}.pair.first", f"{first} tokens"
            else:
                size += f", {first} of them without the pair's second text"
        return ContextLengthError(field, f"has {size}, {limit}; shorten it or set truncation")

    def _encode(self, source: Input | TextPair) -> Encoded:
        prompts = self._preparer.prompts
        if isinstance(source, TokenIds) and self._names_prompt:
            raise InvalidRequestError("", "is token_ids, which prompt_name cannot add to")
        if isinstance(source, Chat | TokenIds):
            return self._encode_whole(source)
        texts = [source] if isinstance(source, str) else [source.first, source.second]
        for name, text in zip(["pair.first", ""][-len(texts) :], texts, strict=True):
            check_size(name, len(text.encode()), prompts.max_bytes, "bytes", ContextLengthError)
        encoded = encode_texts(
            prompts.texts, self._pooling, self._prompt, texts, self._context, self._truncation
        )
        if not encoded.token_ids:
            raise InvalidRequestError("", "is empty: it has 0 tokens, and at least 1 is needed")
        self._preparer.vocabulary.check("", encoded.token_ids)
        return encoded

    def _encode_whole(self, source: Chat | TokenIds) -> Encoded:
        prompts = self._preparer.prompts
        _, prompt, overridden = self._preparer.settled(source)
        self.overridden |= dict.fromkeys(overridden)
        if isinstance(prompt, Chat):
            prompt = replace(prompt, is_finished=True)
        token_ids = prompts.encode(prompt)
        if len(token_ids) <= self._context or self._truncation is Truncation.REFUSE:
            return Encoded(token_ids)
        if isinstance(prompt, Chat) and self._truncation is Truncation.KEEP_START:
            raise ContextLengthError("", "is too long, and a chat must keep its last turn, so use KEEP_END")
        kept = prompts.truncate(prompt, token_ids, self._context, self._truncation)
        return Encoded(kept, truncated_tokens=len(token_ids) - len(kept))


def _classified(pooling: Pooling, result: Pooled) -> Pooled:
    scores = result.values.astype(np.float64)
    totals = np.logaddexp.reduce(scores) if pooling.activation == "softmax" else np.logaddexp(0, scores)
    probabilities = [] if pooling.activation == "none" else np.exp(scores - totals).tolist()
    return replace(
        result,
        label=pooling.labels[int(scores.argmax())],
        probabilities=probabilities,
        labels=pooling.labels,
        relevance=float(scores[0] if pooling.ranks_by_raw_score else np.exp(-np.logaddexp(0, -scores[0]))),
    )


def _cut(pooling: Pooling, dimensions: int | None, result: Pooled) -> Pooled:
    if dimensions is None:
        return result
    values = result.values[:dimensions]
    return replace(result, values=normalized(values) if pooling.is_normalized else values)
