"""What every HTTP route asks of the service: which model a name means, and one or several replies."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenwire_server.config.settings import Config
from tokenwire_server.errors import NotFoundError
from tokenwire_server.limits import check_size
from tokenwire_server.observing.record import Record
from tokenwire_server.reply import Chunk, Summary
from tokenwire_server.request import Constraint, Input, Options, RawRequest
from tokenwire_server.service import Service

MAX_REPLIES = 128
# What Hugging Face's clients and examples send when they have only an address.
_PLACEHOLDERS = ("", "dummy", "tgi")


@dataclass(frozen=True)
class Ask:
    inputs: Sequence[Input]
    options: Options
    model: str = ""
    constraint: Constraint | None = None
    cache_salt: str = ""
    count: int = 1  # of replies to each input


class Replies:
    def __init__(self, service: Service, config: Config) -> None:
        self.service = service
        self._served_names = [*config.model_name, config.model]

    def model_names(self) -> list[str]:
        return list(dict.fromkeys([*self._served_names, *self.service.catalog().names()]))

    def adapter_of(self, model: str) -> str:
        if model in self.service.catalog().names():
            return model
        if model not in (*self._served_names, *_PLACEHOLDERS):
            raise NotFoundError(
                f"there is no model {model[:256]!r}; the server has {', '.join(self.model_names())}"
            )
        return ""

    async def stream(self, ask: Ask, record: Record) -> AsyncGenerator[tuple[int, Chunk], None]:
        """Chunks with the number of their reply. Closing it, or any reply's error, stops them all."""
        info = self.service.info()
        most = min(MAX_REPLIES, info.execution.max_running + info.max_queued)
        check_size("n", len(ask.inputs) * ask.count, most, "replies over all prompts")
        raws = self._requests(ask, record)
        records = [record, *(replace(record) for _ in raws[1:])]  # each times its own tokens
        streams = [self.service.stream(*pair) for pair in zip(raws, records, strict=True)]
        reading = {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
        try:
            while reading:
                done, _ = await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED)
                for task in sorted(done, key=reading.__getitem__):
                    index, chunk = reading.pop(task), task.result()
                    yield index, chunk
                    if chunk.summary is None:
                        reading[asyncio.ensure_future(anext(streams[index]))] = index
        finally:
            for task in reading:
                task.cancel()
            await asyncio.gather(*reading, return_exceptions=True)
            for stream in streams:
                await stream.aclose()
            record.generated_tokens = sum(each.generated_tokens for each in records)

    async def whole(self, ask: Ask, record: Record) -> list[Chunk]:
        parts: dict[int, list[Chunk]] = {}
        async for index, chunk in self.stream(ask, record):
            parts.setdefault(index, []).append(chunk)
        return [Chunk.join(parts[index]) for index in sorted(parts)]

    def _requests(self, ask: Ask, record: Record) -> list[RawRequest]:
        def seeded(offset: int) -> Options:
            sampling = ask.options.sampling
            if "seed" not in sampling:
                return ask.options
            seed = (sampling["seed"] + offset + 2**63) % 2**64 - 2**63
            return replace(ask.options, sampling={**sampling, "seed": seed})

        return [
            RawRequest(
                input=source,
                request_id=record.request_id,
                options=seeded(offset),
                constraint=ask.constraint,
                cache_salt=ask.cache_salt,
                adapter=self.adapter_of(ask.model),
                caller=record.caller,
                arrival=record.arrival,
            )
            for source in ask.inputs
            for offset in range(ask.count)
        ]


def own_notes(summary: Summary) -> dict[str, Any]:
    """What a caller should know, and neither API has a place for."""
    return {
        "finish_reason": summary.finish_reason.name.lower(),
        "seed": summary.seed,
        "overridden": summary.overridden,
        "truncated_prompt_tokens": summary.usage.truncated_prompt_tokens,
    }
