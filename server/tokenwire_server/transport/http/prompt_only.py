"""The reply to `max_tokens: 0` with `echo`: the prompt and its logprobs, with no new token."""

from collections.abc import AsyncGenerator
from dataclasses import replace

from tokenwire_server.api.reply import Chunk, FinishReason
from tokenwire_server.api.request import RawRequest
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.record import Record


async def prompt_only_stream(
    service: Service, raw: RawRequest, record: Record
) -> AsyncGenerator[Chunk, None]:
    """Yield the reply as one chunk. Every prefill gives a token, so one is asked for and left out."""
    options = replace(raw.options, sampling={**raw.options.sampling, "max_new_tokens": 1})
    reply = await service.generate(replace(raw, options=options), record)
    assert reply.summary
    usage = replace(reply.summary.usage, completion_tokens=0, reasoning_tokens=0)
    yield Chunk(
        text=await service.decode(reply.prompt_ids, record),
        prompt_ids=reply.prompt_ids,
        fingerprint=reply.fingerprint,
        prompt_logprobs=reply.prompt_logprobs,
        summary=replace(reply.summary, finish_reason=FinishReason.MAX_TOKENS, matched_stop="", usage=usage),
    )
