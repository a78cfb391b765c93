"""What the front end and the engine process say to each other, as pickles on a private socket pair.

The front end sends commands, each about one numbered call. The engine process sends messages, each a time
and a list of events, so that all of a step's tokens cost one write.
"""

import pickle
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, Literal, NamedTuple

from tokenwire_server.api.errors import RequestError
from tokenwire_server.api.prefill import PoolRequest, ScoreRequest
from tokenwire_server.api.reply import Chunk, ModelInfo
from tokenwire_server.api.request import Envelope, Input, RawRequest
from tokenwire_server.serving.served_models import ModelCard, ServedModels

HEADER = struct.Struct("<Q")  # the length of the pickle that follows

Pool = Literal["tokenize", "large", "compile", "images", "adapters"]


def framed(value: object) -> bytes:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(data)) + data


def read_frame(stream: BinaryIO) -> Any:
    """The next value. Raises EOFError once the other process has closed the link, or died."""
    try:
        (size,) = HEADER.unpack(stream.read(HEADER.size))
        if len(data := stream.read(size)) == size:
            return pickle.loads(data)
    except (struct.error, ConnectionError):
        pass
    raise EOFError


class Tokenize(NamedTuple):
    source: Input
    envelope: Envelope


class TokenizeBare(NamedTuple):
    text: str


class TokenizeSpans(NamedTuple):
    text: str
    add_special_tokens: bool


class LoadAdapter(NamedTuple):
    name: str
    source: str
    is_rollout: bool = False  # if so, the source must be in the folder of --rollouts


class UnloadAdapter(NamedTuple):
    name: str


class PlanReload(NamedTuple):
    """Answered with the Config of the engine process that is to take over."""

    source: str


Admin = LoadAdapter | UnloadAdapter | PlanReload
Work = RawRequest | ScoreRequest | PoolRequest | Tokenize | TokenizeBare | TokenizeSpans | Admin


class Open(NamedTuple):
    """Command: do a call's work on a thread pool, and send an Answer. A job is only prepared."""

    work: bytes  # stays pickled while it waits, since the front end has counted its memory in that form
    pool: Pool
    tenant: str
    adapter: str
    request_id: str
    hold: int  # the number of a Hold, or NO_CALL


class Hold(NamedTuple):
    """Command: give this many Opens the version that an adapter has now. A Cancel gives up the rest."""

    adapter: str
    opens: int


class Start:
    """Command: submit the prepared job, whose memory the front end has now counted."""


class Cancel:
    """Command: the call has ended."""


class Granted(NamedTuple):
    """Command: the reply to a Take."""

    refusal: RequestError | None


class AskStatus:
    """Command: send a Status."""


class SetPaused(NamedTuple):
    """Command: stop stepping and keep every job, or go on."""

    paused: bool


Command = Open | Hold | Start | Cancel | Granted | AskStatus | SetPaused


class Prepared(NamedTuple):
    """The answer for a job: its prompt, and the memory to count before it starts, by what it is for."""

    prompt_ids: Sequence[int]
    prompt_tokens: int
    sizes: dict[str, int]
    fingerprint: str


class Answer(NamedTuple):
    """Event: the result of a call's work. It ends the call, unless it is a Prepared."""

    value: Any


class Began:
    """Event: the model has begun on the call's job."""


class Take(NamedTuple):
    """Event: count this much more memory for the call, and say whether it was Granted."""

    size: int
    what: str


class GiveBack(NamedTuple):
    size: int


class Serving(NamedTuple):
    """Event without a call: the model is ready, or its adapters have changed."""

    info: ModelInfo
    models: ServedModels[ModelCard]
    changes: Sequence[str]  # see Deployment


class Logged(NamedTuple):
    """Event without a call: text for stderr."""

    text: str


# Nearly every event is a chunk with only text, reasoning and token ids. A list of those pickles fastest.
PlainChunk = list[Any]
CallEvent = PlainChunk | Chunk | RequestError | Answer | Began | Take | GiveBack
NO_CALL = 0


def packed(chunk: Chunk) -> Chunk | PlainChunk:
    if chunk.summary or chunk.logprobs or chunk.prompt_logprobs or chunk.call_deltas:
        return chunk
    return [chunk.text, chunk.reasoning, chunk.token_ids]


def unpacked(chunk: PlainChunk) -> Chunk:
    text, reasoning, token_ids = chunk
    return Chunk(text, token_ids, reasoning=reasoning)


def ends_call(event: CallEvent) -> bool:
    """Whether the event is the last of its call, which both processes then forget."""
    if isinstance(event, Answer):
        return not isinstance(event.value, Prepared)
    return isinstance(event, RequestError) or (isinstance(event, Chunk) and event.summary is not None)
