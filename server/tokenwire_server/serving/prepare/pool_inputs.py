"""Tokenizes the inputs of a Classify or an Embed call, and fits each to the context."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import ContextLengthError, InvalidRequestError
from tokenwire_server.api.limits import MAX_INT32, check_range, check_size, shortened
from tokenwire_server.api.pooling import Pooling
from tokenwire_server.api.prefill import PoolRequest, TextPair
from tokenwire_server.api.request import Input, Options, TokenIds, Truncation
from tokenwire_server.decoding.readers import PoolingReader
from tokenwire_server.prompts.texts import Encoded, TextEncoder, Window
from tokenwire_server.serving.prepare.generate import RequestPreparer
from tokenwire_server.serving.prepare.prefills import Prefill


def encode_texts(
    encoder: TextEncoder,
    pooling: Pooling,
    prompt: str,
    texts: Sequence[str],
    budget: int,
    mode: Truncation,
    only_first: bool = False,
) -> Encoded:
    if (template := pooling.template) and (template.is_required or len(texts) in template.takes):
        return encoder.encode_in(template, prompt, texts, budget, mode)
    texts = [prompt + texts[0], *texts[1:]]
    if pooling.lowers_case:
        texts = [text.lower() for text in texts]
    # Only truncation needs the prompt's length.
    protected = 0 if mode is Truncation.REFUSE else encoder.prompt_length(prompt)
    return encoder.encode(texts, budget, mode, protected, only_first)


class InputEncoder:
    def __init__(self, preparer: RequestPreparer, pooling: Pooling, request: PoolRequest) -> None:
        self._preparer, self._pooling = preparer, pooling
        self._context = preparer.execution.context_tokens
        self._max_text_tokens, truncation = request.max_text_tokens, request.truncation
        if self._max_text_tokens is not None:
            check_range("max_text_tokens", self._max_text_tokens, 1, MAX_INT32)
        self._is_zero_shot = request.candidate_labels is not None
        requested, overridden = Options(truncation=truncation).without(preparer.fixed)
        self._truncation = requested.truncation or preparer.default_truncation
        # A text's own limit asks for a cut, but not for one of the whole input.
        self._text_truncation = self._truncation
        if self._truncation is Truncation.REFUSE and not truncation and not preparer.fixed.truncation:
            self._text_truncation = Truncation.KEEP_START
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
        with _naming(field):
            encoded = self._encode(source)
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

    def windows(self, index: int, text: str, stride: int | None) -> Iterator[tuple[Prefill, Window]]:
        """A token classifier's passes over one text."""
        with _naming(f"inputs[{index}]"):
            self._check_bytes("", text)
            for window in self._preparer.prompts.texts.windows(text, self._context, self._truncation, stride):
                if (length := len(self._checked(window.encoded).token_ids)) > self._context:
                    raise ContextLengthError(
                        "",
                        f"has {length} tokens, and the model takes {self._context}; set stride or truncation",
                    )
                yield Prefill(window.encoded, PoolingReader(self._pooling, length)), window

    def _too_long(self, field: str, source: Input | TextPair, encoded: Encoded) -> ContextLengthError:
        length, limit = len(encoded.token_ids), f"and the model takes {self._context}"
        if encoded.truncated_tokens:
            return ContextLengthError(field, f"cannot be cut below {length} tokens, {limit}")
        size = f"{length} tokens"
        if self._is_zero_shot:
            size += " with its hypothesis"
        elif isinstance(source, TextPair):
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
            if self._max_text_tokens:
                raise InvalidRequestError("", "is not text, which max_text_tokens is for")
            return self._encode_whole(source)
        texts = [source] if isinstance(source, str) else [source.first, source.second]
        for name, text in zip(["pair.first", ""][-len(texts) :], texts, strict=True):
            self._check_bytes("" if self._is_zero_shot else name, text)
        cut, mode = 0, self._truncation
        if self._max_text_tokens:
            which = 0 if self._is_zero_shot else -1
            texts[which], cut = prompts.texts.shortened(
                texts[which], self._max_text_tokens, self._text_truncation
            )
        encoded = encode_texts(
            prompts.texts, self._pooling, self._prompt, texts, self._context, mode, self._is_zero_shot
        )
        return self._checked(
            replace(encoded, truncated_tokens=encoded.truncated_tokens + cut) if cut else encoded
        )

    def _check_bytes(self, name: str, text: str) -> None:
        check_size(name, len(text.encode()), self._preparer.prompts.max_bytes, "bytes", ContextLengthError)

    def _checked(self, encoded: Encoded) -> Encoded:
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


@contextmanager
def _naming(field: str) -> Iterator[None]:
    """Re-raise an error about an input under that input's name."""
    try:
        yield
    except InvalidRequestError as error:
        if error.field == "stride":
            raise
        inner = f".{error.field}" if error.field.startswith(("chat", "pair")) else ""
        raise type(error)(field + inner, error.problem) from None
