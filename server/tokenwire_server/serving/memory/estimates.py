"""Estimates of the memory that requests and replies take, which --max-buffer-bytes is counted in."""

from tokenwire_server.api.reply import Chunk, Tokenized, TokenLogprob
from tokenwire_server.api.request import Request

VALUE_BYTES = 128  # a field of a message, or a JSON value
USUAL_GROWTH = 16  # from bytes on the wire to memory, for a guess before they have been looked at
_ID_BYTES = 48  # an int in a list
_TOKEN_BYTES = 100
_LOGPROB_BYTES = 500  # a token's or an alternative's: as an object, as JSON values and as text
_SPAN_BYTES = 500  # as two numbers, as a JSON object and as text
_CHUNK_BYTES = 400
_PREFILL_BYTES = 2000
_NUMBER_BYTES = 60  # in an array, as an object and as JSON text
_EMOJI_MARKS = (b"\xf0", b"\xf1", b"\xf2", b"\xf3", b"\xf4", b"\\ud", b"\\uD")


def text_bytes(data: bytes | bytearray) -> int:
    """UTF-8 or JSON as strings. One emoji makes Python store four bytes for every character of its string."""
    return len(data) * (4 if any(mark in data for mark in _EMOJI_MARKS) else 2)


def of_prefills(inputs: int, tokens: int, values: int) -> dict[str, int]:
    """Score, Classify or Embed. Each token counts twice: its id, and its segment or target id."""
    return {
        "the inputs": inputs * _PREFILL_BYTES + tokens * 2 * _ID_BYTES,
        "the reply": numbers_bytes(values),
    }


def numbers_bytes(count: int) -> int:
    """The numbers in a reply of Score, Classify or Embed."""
    return count * _NUMBER_BYTES


def of_request(request: Request) -> dict[str, int]:
    """The prompt's logprobs are counted in advance, so that too many are refused before any work."""
    tokens, output = len(request.prompt_ids), request.output
    logprobs = tokens * (1 + (output.top_logprobs or 0)) if output.prompt_logprobs else 0
    # Both processes have the prompt's ids.
    return {"the prompt": 2 * tokens * _ID_BYTES, "the prompt's logprobs": logprobs * _LOGPROB_BYTES}


def chunk_bytes(chunk: Chunk) -> int:
    """A chunk's contents: its tokens, their logprobs and the prompt's."""
    size = len(chunk.token_ids) * _TOKEN_BYTES
    if chunk.logprobs or chunk.prompt_logprobs:
        size += _logprobs_bytes(chunk.logprobs) + _logprobs_bytes(chunk.prompt_logprobs)
    return size


def delivered_bytes(chunk: Chunk) -> int:
    """What a backend's chunk adds. Until it is read, each token waits in a chunk of its own."""
    size = len(chunk.token_ids) * (_TOKEN_BYTES + _CHUNK_BYTES)
    return size + _logprobs_bytes(chunk.logprobs) if chunk.logprobs else size


def freed_bytes(chunk: Chunk, kept: bool) -> int:
    """What reading a chunk frees. Its contents stay if they are `kept` for a whole reply."""
    return len(chunk.token_ids) * _CHUNK_BYTES + (0 if kept else chunk_bytes(chunk))


def tokenized_bytes(tokenized: Tokenized) -> int:
    return len(tokenized.token_ids) * _TOKEN_BYTES + len(tokenized.token_starts) * _SPAN_BYTES


def _logprobs_bytes(entries: list[TokenLogprob]) -> int:
    return sum(1 + len(entry.top) for entry in entries) * _LOGPROB_BYTES
