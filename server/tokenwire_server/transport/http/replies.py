"""Runs the replies of one HTTP call concurrently: `n` for each prompt."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

from tokenwire_server.api.limits import check_size
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Options, RawRequest
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.body.parsed import MAX_REPLIES, ParsedBody
from tokenwire_server.transport.http.models import Model
from tokenwire_server.transport.http.prompt_only import prompt_only_stream

_PROMPT_ONLY_FIELDS = frozenset({"sampling.max_new_tokens", "output.echo_prompt"})


class Replies:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def stream(
        self, parsed: ParsedBody, model: Model, record: Record, kept: bool = False
    ) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Yield each chunk with its reply's index. Closing it, or any reply's error, cancels them all."""
        info = self._service.info()
        # More than the queue holds is a 400, since a 429 would come back at every retry.
        limit = min(MAX_REPLIES, info.execution.max_running + info.max_queued)
        check_size("n" if parsed.count > 1 else "prompt", parsed.replies, limit, "replies in all")
        with parsed.with_body_field_names():
            raws = [_request(parsed, index, model, record) for index in range(parsed.replies)]
        records = [record, *(replace(record) for _ in raws[1:])]  # each times its own tokens
        # Where the deployment pins either field, the request is an ordinary one.
        prompt_only = parsed.prompt_only and _PROMPT_ONLY_FIELDS.isdisjoint(info.fixed)
        start = (
            partial(prompt_only_stream, self._service)
            if prompt_only
            else partial(self._service.stream, kept=kept)
        )
        streams = [start(*pair) for pair in zip(raws, records, strict=True)]
        reading = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
        try:
            while reading:
                done, _ = await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
                for task in sorted(done, key=reading.__getitem__):
                    index = reading.pop(task)
                    with parsed.with_body_field_names(index):
                        chunk = task.result()
                    yield index, chunk
                    if chunk.summary is None:
                        reading[asyncio.ensure_future(anext(streams[index]))] = index
        finally:
            for task in reading:
                task.cancel()
            await asyncio.gather(*reading, return_exceptions=True)
            for stream in streams:
                await stream.aclose()
            record.prompt_tokens = sum(each.prompt_tokens for each in records[:: parsed.count])
            record.generated_tokens = sum(each.generated_tokens for each in records)

    async def whole(self, parsed: ParsedBody, model: Model, record: Record) -> list[Chunk]:
        parts: dict[int, list[Chunk]] = {}
        async for index, chunk in self.stream(parsed, model, record, kept=True):
            Chunk.gather(parts.setdefault(index, []), chunk)
        return [Chunk.join(parts[index]) for index in sorted(parts)]


def _request(parsed: ParsedBody, index: int, model: Model, record: Record) -> RawRequest:
    prompt, offset = divmod(index, parsed.count)
    sampling = parsed.sampling
    if "seed" in sampling:  # each reply gets its own seed, which wraps as an int64 does
        sampling = {**sampling, "seed": (sampling["seed"] + offset + 2**63) % 2**64 - 2**63}
    source, options = parsed.inputs[prompt], Options(sampling, parsed.output, parsed.truncation)
    envelope = record.envelope(model.adapter, parsed.cache_salt)
    return RawRequest(
        envelope, source, options, parsed.constraint, parsed.max_prompt_tokens, parsed.api_defaults
    )
