"""Prepares a Score call: a prefill of the prompt and each candidate, which reads the candidate's rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tokenwire_server.api.conversation import Chat, Message
from tokenwire_server.api.errors import ContextLengthError, InvalidRequestError
from tokenwire_server.api.limits import check_size
from tokenwire_server.api.pooling import Vector
from tokenwire_server.api.prefill import Candidate, CandidateScore, ScoreRequest
from tokenwire_server.api.request import Input, TokenIds
from tokenwire_server.decoding.readers import ReplyReader
from tokenwire_server.prompts.encoder import field_of
from tokenwire_server.prompts.texts import Encoded
from tokenwire_server.serving.memory.buffers import MemoryAccount
from tokenwire_server.serving.prepare.generate import RequestPreparer
from tokenwire_server.serving.prepare.image_encoding import ImagePreparer, images_of
from tokenwire_server.serving.prepare.prefills import Prefill, Prefills, collected


@dataclass(frozen=True, slots=True)
class _Answered:
    """A decoder's tokens, of which those from `start` on are a candidate's."""

    token_ids: list[int]
    start: int


def prepare_score(
    preparer: RequestPreparer, request: ScoreRequest, account: MemoryAccount, is_over: Callable[[], bool]
) -> Prefills[CandidateScore]:
    _, prompt, overridden = preparer.settled(request.input)
    images = ImagePreparer(preparer.images, request.envelope, account, is_over)
    prompt = images.described(prompt)
    prompt_ids = preparer.prompts.encode(prompt)
    execution = preparer.execution
    encoder_ids = [] if preparer.decoder_start_id is None else prompt_ids
    limit = execution.context_tokens if encoder_ids else execution.max_prompt_logprobs
    check_size(field_of(prompt), len(prompt_ids), limit, "tokens", ContextLengthError)
    image_positions = _image_positions(prompt, prompt_ids)

    def answered(index: int, candidate: Candidate) -> _Answered:
        with _blaming(f"candidates[{index}]"):
            found = _answered(preparer, prompt, prompt_ids, candidate, request.open_ended)
            preparer.vocabulary.check("", found.token_ids[found.start :])
            if found.start >= len(found.token_ids):
                raise InvalidRequestError("", "is empty: it has 0 tokens, and at least 1 is needed")
            if _image_positions(prompt, found.token_ids) != image_positions:
                raise InvalidRequestError("", "would add to the prompt's image tokens, or move them")
            unit = "tokens" if encoder_ids else "tokens with the prompt"
            check_size("", len(found.token_ids), limit, unit, ContextLengthError)
        return found

    tokenized = (answered(index, candidate) for index, candidate in enumerate(request.candidates))
    wholes = collected("candidates", tokenized, lambda each: len(each.token_ids) + len(encoder_ids), is_over)
    # A candidate may merge with the prompt's last token. Probabilities compare only from a common start.
    start = min(each.start for each in wholes)
    shown = images.encoded(prompt, prompt_ids)
    inputs = [
        Prefill(
            Encoded(each.token_ids[:-1]), ReplyReader(start - 1, each.token_ids[start:]), encoder_ids, shown
        )
        for each in wholes
    ]

    def finish(values: list[Vector]) -> list[CandidateScore]:
        totals = np.array([logprobs.sum(dtype=np.float64) for logprobs in values])
        shares = np.exp(totals - np.logaddexp.reduce(totals)).tolist()
        owns = [logprobs[each.start - start :] for each, logprobs in zip(wholes, values, strict=True)]
        return [
            CandidateScore(float(own.sum(dtype=np.float64)), share, each.token_ids[each.start :], own)
            for each, own, share in zip(wholes, owns, shares, strict=True)
        ]

    value_count = sum(len(each.token_ids) - start for each in wholes)
    is_cached = execution.backend == "batching" and not encoder_ids
    return Prefills(preparer, request.envelope, inputs, finish, value_count, overridden, is_cached)


def _image_positions(prompt: Input, token_ids: list[int]) -> list[int]:
    wanted = {image.text.token_id for image in images_of(prompt) if image.text}
    return [n for n, token_id in enumerate(token_ids) if token_id in wanted] if wanted else []


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    """Name the candidate as the field of any error, since the prompt alone has passed its checks."""
    try:
        yield
    except InvalidRequestError as error:
        raise type(error)(field, error.problem) from None


def _answered(
    preparer: RequestPreparer, prompt: Input, prompt_ids: list[int], candidate: Candidate, open_ended: bool
) -> _Answered:
    prompts, start_id = preparer.prompts, preparer.decoder_start_id
    if isinstance(candidate, Message):
        candidate = _checked_message(preparer, prompt, candidate, open_ended)
    else:
        prompts.checked(candidate)
    before = prompt_ids if start_id is None else [start_id]
    if isinstance(candidate, TokenIds):
        return _Answered([*before, *candidate.ids], len(before))
    if open_ended and not candidate:
        return _Answered(before, len(before))
    if start_id is not None:
        assert isinstance(candidate, str)
        return _Answered([start_id, *prompts.encode_target(candidate, open_ended)], 1)
    if isinstance(prompt, TokenIds):
        raise InvalidRequestError("", "must be token_ids, as the prompt is")
    whole = prompts.encode_answered(prompt, candidate, open_ended)
    pairs = enumerate(zip(whole, prompt_ids, strict=False))
    start = next((n for n, (left, right) in pairs if left != right), len(prompt_ids))
    if not start:
        raise InvalidRequestError("", "merges with the whole prompt, so no token is left to predict it from")
    return _Answered(whole, start)


def _checked_message(
    preparer: RequestPreparer, prompt: Input, message: Message, open_ended: bool
) -> str | Message:
    """The validated message, or its text if it has no more than that."""
    if message.role != "assistant":
        raise InvalidRequestError("", f"must be the assistant's message, not a {message.role} message")
    if not isinstance(prompt, Chat):
        raise InvalidRequestError("", "is a message, which only a chat can be answered with")
    [message] = Chat([message]).checked(preparer.prompts.max_bytes).messages
    only_text = prompt.continue_final_message or preparer.decoder_start_id is not None
    if not (message.tool_calls or message.reasoning or message.name):
        if only_text or not message.parts:
            return message.text
    elif only_text:
        raise InvalidRequestError("", "can only be text here, with no thinking, name or tool calls")
    if open_ended and (message.tool_calls or not message.text):
        raise InvalidRequestError("", "needs text and no tool calls to be open-ended")
    return message
