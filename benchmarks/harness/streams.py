"""Streams replies over gRPC or OpenAI's API, with as little work for each message as Python allows."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import grpc

from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1.inference_pb2_grpc import InferenceServiceStub


@dataclass(frozen=True)
class Call:
    prompt: list[int]
    new_tokens: int
    adapter: str
    sampling: Mapping[str, Any]  # under the names that SamplingParams and /v1/completions share


# Yields the number of tokens in each message of the reply.
Stream = Callable[[Call], AsyncIterator[int]]


def open_streams(address: str, callers: int) -> AbstractAsyncContextManager[list[Stream]]:
    """A connected stream for each caller. Leaving the context cancels the calls that are open."""
    return (_http_streams if address.startswith("http://") else _grpc_streams)(address, callers)


@asynccontextmanager
async def _grpc_streams(address: str, callers: int) -> AsyncIterator[list[Stream]]:
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield [partial(_generate_stream, InferenceServiceStub(channel))] * callers


async def _generate_stream(stub: Any, call: Call) -> AsyncIterator[int]:
    sampling = pb.SamplingParams(max_new_tokens=call.new_tokens, ignore_eos=True, **call.sampling)
    prompt = pb.TokenIds(ids=call.prompt)
    reply = stub.GenerateStream(pb.GenerateRequest(token_ids=prompt, sampling=sampling, adapter=call.adapter))
    while (message := await reply.read()) is not grpc.aio.EOF:
        yield len(message.token_ids)


@asynccontextmanager
async def _http_streams(address: str, callers: int) -> AsyncIterator[list[Stream]]:
    url = urlsplit(address)
    streams: list[Stream] = []
    with ExitStack() as stack:
        for _ in range(callers):
            reader, writer = await asyncio.open_connection(url.hostname, url.port, limit=2**24)
            stack.callback(writer.close)
            streams.append(partial(_completion, url.netloc, reader, writer))
        yield streams


async def _completion(
    host: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, call: Call
) -> AsyncIterator[int]:
    """Tokens are counted by their ids, since a server that falls behind joins several in one event."""
    fields = {"model": call.adapter, "prompt": call.prompt, "max_tokens": call.new_tokens, **call.sampling}
    body = json.dumps(fields | {"stream": True, "ignore_eos": True, "return_token_ids": True})
    headers = f"Host: {host}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    status = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].decode()
    if status.split()[1] != "200":
        raise ConnectionError(f"{status}: {(await reader.read(1000)).decode(errors='replace')}")
    unread = b""
    while True:
        size = int(await reader.readuntil(b"\r\n"), 16)  # of the next chunk
        *events, unread = (unread + (await reader.readexactly(size + 2))[:-2]).split(b"\n\n")
        if not size:
            return
        for event in events:
            if event.startswith(b"data: {"):
                if "choices" not in (data := json.loads(event[6:])):
                    raise ConnectionError(f"the stream broke off with {data}")
                yield sum(len(choice.get("token_ids") or ()) for choice in data["choices"])
