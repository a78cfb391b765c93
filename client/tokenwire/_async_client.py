"""The asyncio client."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, Unpack, overload
from weakref import WeakSet

import grpc

from tokenwire._address import DEFAULT_ADDRESS
from tokenwire._endpoint import ConnectionOptions, Endpoint, Stubs, timeout_seconds
from tokenwire._keys import Metadata
from tokenwire._many.generation import DEFAULT_WAIT_SECONDS, ManyReplies
from tokenwire._many.samples import replies_to
from tokenwire._options import (
    Candidate,
    ClassifyInput,
    ClassifyOptions,
    EmbedInput,
    EmbedOptions,
    GenerateInput,
    GenerateOptions,
    ManyOptions,
    ScoreOptions,
    TokenizeOptions,
)
from tokenwire._prefill_results import Classifications, Embeddings, Scores
from tokenwire._results import Adapter, AdapterList, ModelInfo, ReloadedModel, Reply, Tokenization
from tokenwire._streams import AsyncStream
from tokenwire._wire import prefills
from tokenwire._wire.requests import (
    generate_request,
    health_request,
    load_adapter_request,
    reload_request,
    repeated_requests,
    set_paused_request,
    tokenize_request,
    unload_adapter_request,
)
from tokenwire._wire.responses import (
    is_serving,
    to_adapter,
    to_adapter_list,
    to_model_info,
    to_reloaded_model,
    to_reply,
    to_tokenization,
)
from tokenwire._wire.status import explained_missing_adapter_service, translated_async_errors
from tokenwire.v1 import adapters_pb2
from tokenwire.v1 import inference_pb2 as pb


class _LoopChannel:
    """A channel and the event loop that it is tied to."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.loop = asyncio.get_running_loop()
        self.channel = endpoint.open(grpc.aio)
        self.stubs = Stubs(self.channel)


class AsyncClient:
    """The asyncio form of `Client`. Build it anywhere; it binds to the event loop of its first call."""

    _wait_seconds = DEFAULT_WAIT_SECONDS
    _is_local = False  # whether the server is known to see our files

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        **options: Unpack[ConnectionOptions],
    ) -> None:
        self._endpoint = Endpoint(address, options)
        self._timeout = timeout_seconds(timeout)
        self._opened: _LoopChannel | None = None
        self._streams: WeakSet[AsyncStream] = WeakSet()
        self._closed = False

    @overload
    async def generate(
        self,
        prompt: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        token_ids: Sequence[int] | None = None,
        n: None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Reply: ...

    @overload
    async def generate(
        self,
        prompt: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        token_ids: Sequence[int] | None = None,
        n: int,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Reply]: ...

    async def generate(
        self,
        prompt: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        token_ids: Sequence[int] | None = None,
        n: int | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Reply | list[Reply]:
        """Returns the whole reply to exactly one of `prompt` (raw text), `messages` and `token_ids`.

        With `n`, returns a list of that many replies, from concurrent calls. An error cancels the others.
        """
        request = generate_request(prompt, messages, token_ids, options)
        if n is None:
            return to_reply(await self._call(self._stubs().inference.Generate, request, timeout))
        requests, seconds = repeated_requests(request, n), timeout_seconds(timeout, self._timeout)
        return await replies_to(requests, self._stubs(), self._call, seconds)

    @overload
    async def generate_many(
        self,
        inputs: Iterable[GenerateInput],
        *,
        n: None = None,
        return_exceptions: Literal[False] = False,
        timeout: float | None = None,
        **options: Unpack[ManyOptions],
    ) -> list[Reply]: ...

    @overload
    async def generate_many(
        self,
        inputs: Iterable[GenerateInput],
        *,
        n: int | None = None,
        return_exceptions: bool = False,
        timeout: float | None = None,
        **options: Unpack[ManyOptions],
    ) -> list[Any]: ...

    async def generate_many(
        self,
        inputs: Iterable[GenerateInput],
        *,
        n: int | None = None,
        return_exceptions: bool = False,
        timeout: float | None = None,
        **options: Unpack[ManyOptions],
    ) -> list[Any]:
        """Returns each input's reply, or with `n` a list of them, in order. Overload and faults are retried.

        An input is raw text, messages, token ids, or a dict of `generate`'s keywords, which beat `options`.
        With `return_exceptions`, an input that fails has its error in place of a reply.
        """
        many = ManyReplies(inputs, n, options, self._wait_seconds)
        max_running = (await self.info(timeout=timeout)).limits.max_running
        generate = partial(self._call, self._stubs().inference.Generate, timeout=timeout)
        return await many.run(generate, max_running, return_exceptions)

    def stream(
        self,
        prompt: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        token_ids: Sequence[int] | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncStream:
        """Like `generate`, but gives the reply as it is made. Use it with `async for`, without `await`."""
        request = generate_request(prompt, messages, token_ids, options)
        seconds = timeout_seconds(timeout, self._timeout)
        start = self._stubs().inference.GenerateStream
        stream = AsyncStream(start(request, timeout=seconds, metadata=self._endpoint.metadata), self)
        self._streams.add(stream)
        return stream

    async def score(
        self,
        prompt: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        token_ids: Sequence[int] | None = None,
        candidates: Sequence[Candidate],
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> Scores:
        """Gives the logprob of each candidate reply: a text, an assistant's message or token ids."""
        request = prefills.score_request(prompt, messages, token_ids, candidates, options)
        return prefills.to_scores(await self._call(self._stubs().inference.Score, request, timeout))

    async def classify(
        self,
        inputs: Sequence[ClassifyInput],
        *,
        timeout: float | None = None,
        **options: Unpack[ClassifyOptions],
    ) -> Classifications:
        """Classifies each input: a text, a pair of texts, a list of messages or a list of token ids."""
        request = prefills.classify_request(inputs, options)
        return prefills.to_classifications(
            await self._call(self._stubs().inference.Classify, request, timeout)
        )

    async def embed(
        self, inputs: Sequence[EmbedInput], *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> Embeddings:
        """Gives the vector of each input: a text or a list of token ids."""
        request = prefills.embed_request(inputs, options)
        return prefills.to_embeddings(await self._call(self._stubs().inference.Embed, request, timeout))

    async def tokenize(
        self,
        prompt: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        token_ids: Sequence[int] | None = None,
        adapter: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        timeout: float | None = None,
        **options: Unpack[TokenizeOptions],
    ) -> Tokenization:
        """Shows the tokens and the text that `generate` would give the model."""
        request = tokenize_request(prompt, messages, token_ids, adapter, {"tools": tools, **options})
        return to_tokenization(await self._call(self._stubs().inference.Tokenize, request, timeout))

    async def info(self, *, timeout: float | None = None) -> ModelInfo:
        """Describes the model, how it is run, and the server's defaults and limits."""
        request = pb.GetModelInfoRequest()
        return to_model_info(await self._call(self._stubs().inference.GetModelInfo, request, timeout))

    async def health(self, service: str = "", *, timeout: float | None = None) -> bool:
        """Whether `service` is SERVING: "" asks if the server is ready, "liveness" if it is alive."""
        return is_serving(await self._call(self._stubs().health.Check, health_request(service), timeout))

    async def load_adapter(
        self, name: str, source: str | os.PathLike[str], *, timeout: float | None = None
    ) -> Adapter:
        """Loads `source`, a folder on the server or a hub id, as `name`. It replaces any of that name."""
        request = load_adapter_request(name, source, self._is_local)
        response = await self._admin_call(self._stubs().adapters.LoadAdapter, request, timeout)
        return to_adapter(response.adapter)

    async def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        """Removes an adapter. Requests that have begun still finish."""
        await self._admin_call(self._stubs().adapters.UnloadAdapter, unload_adapter_request(name), timeout)

    async def list_adapters(self, *, timeout: float | None = None) -> AdapterList:
        """Lists the adapters that requests can choose, and the limits on them."""
        request = adapters_pb2.ListAdaptersRequest()
        return to_adapter_list(await self._admin_call(self._stubs().adapters.ListAdapters, request, timeout))

    async def set_paused(self, paused: bool, *, timeout: float | None = None) -> None:
        """Stops or restarts generation. Requests are kept, and new ones wait."""
        await self._admin_call(self._stubs().adapters.SetPaused, set_paused_request(paused), timeout)

    async def reload(self, source: str | os.PathLike[str], *, timeout: float | None = None) -> ReloadedModel:
        """Serves `source`, a full checkpoint of the same shape. Requests that have begun finish as before."""
        request = reload_request(source, self._is_local)
        return to_reloaded_model(await self._admin_call(self._stubs().adapters.ReloadModel, request, timeout))

    async def close(self) -> None:
        """Closes the connection and cancels its open calls."""
        self._closed = True
        # Older versions of grpcio leave a stream's reader waiting for good when its channel closes.
        for stream in list(self._streams):
            await stream.close()
        if self._opened is not None:
            await self._opened.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def _stubs(self) -> Stubs:
        if self._closed:
            raise ValueError("the client is closed")
        # Open the channel on first use: one opened before asyncio.run would be tied to the wrong loop.
        if self._opened is None:
            self._opened = _LoopChannel(self._endpoint)
        if self._opened.loop is not asyncio.get_running_loop():
            raise RuntimeError("this AsyncClient belongs to another event loop; make one for each loop")
        return self._opened.stubs

    async def _call(
        self, method: Any, request: object, timeout: float | None, metadata: Metadata | None = None
    ) -> Any:
        metadata = self._endpoint.metadata if metadata is None else metadata
        with translated_async_errors():
            return await method(request, timeout=timeout_seconds(timeout, self._timeout), metadata=metadata)

    async def _admin_call(self, method: Any, request: object, timeout: float | None) -> Any:
        with explained_missing_adapter_service():
            return await self._call(method, request, timeout, self._endpoint.admin_metadata())
