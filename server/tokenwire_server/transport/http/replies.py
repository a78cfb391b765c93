"""Runs the replies of one HTTP call concurrently: `n` for each prompt."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import replace
from itertools import islice

from tokenwire_server.api.limits import check_size
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Options, RawRequest
from tokenwire_server.serving.service import Service
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.http.body.parsed import MAX_REPLIES, ParsedBody
from tokenwire_server.transport.http.models import Model

_MOST_AT_ONCE = 128


class Replies:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def stream(
        self, parsed: ParsedBody, model: Model, record: Record, kept: bool = False
    ) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Yield each chunk with its reply's index. Closing it, or any reply's error, cancels them all."""
        info = self._service.info()
        check_size("n" if parsed.count > 1 else "prompt", parsed.replies, MAX_REPLIES, "replies in all")
        if model.adapter and parsed.replies > 1:
            self._service.hold_adapter(model.adapter, parsed.replies, record)
        records = [record, *(replace(record) for _ in range(1, parsed.replies))]  # each times its own tokens
        streams: dict[int, AsyncGenerator[Chunk, None]] = {}
        reading: dict[asyncio.Future[Chunk], int] = {}
        unopened = iter(range(parsed.replies))

        def open_next(count: int) -> None:
            for index in islice(unopened, count):
                with parsed.with_body_field_names():
                    raw = _request(parsed, index, model, record)
                streams[index] = self._service.stream(raw, records[index], kept=kept)
                reading[asyncio.ensure_future(anext(streams[index]))] = index

        try:
            # Each open reply takes a slot, so the others wait here until one ends.
            open_next(min(_MOST_AT_ONCE, info.execution.max_running + info.max_queued))
            while reading:
                done, _ = await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
                for task in sorted(done, key=reading.__getitem__):
                    index = reading.pop(task)
                    with parsed.with_body_field_names(index):
                        chunk = task.result()
                    yield index, chunk
                    if chunk.summary is None:
                        reading[asyncio.ensure_future(anext(streams[index]))] = index
                    else:
                        await streams.pop(index).aclose()
                        open_next(1)
        finally:
            for task in reading:
                task.cancel()
            await asyncio.gather(*reading, return_exceptions=True)
            for stream in streams.values():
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
        envelope,
        source,
        options,
        parsed.constraint,
        parsed.max_prompt_tokens,
        parsed.api_defaults,
        prompt_only=parsed.prompt_only,
    )
