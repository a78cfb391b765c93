"""The blocking client."""

import os
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, Unpack, overload

import grpc

from tokenwire._address import DEFAULT_ADDRESS
from tokenwire._endpoint import ConnectionOptions, Endpoint, Stubs, timeout_seconds
from tokenwire._keys import Metadata
from tokenwire._many.blocking import response_of, run_blocking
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
from tokenwire._streams import Stream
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
from tokenwire._wire.status import explained_missing_adapter_service, translated_errors
from tokenwire.v1 import adapters_pb2
from tokenwire.v1 import inference_pb2 as pb


class Client:
    """A connection to a tokenwire server, opened by the first call. Threads may share it.

    `timeout` is the seconds that a whole call may take, unless the call gives its own. None is no limit.
    `admin_key` is sent with `reload` and the adapter calls, and `api_key` with the rest. `tls`, `tls_ca`,
    `tls_cert` and `tls_key` secure the connection, and `balance` spreads calls over replicas.
    """

    _wait_seconds = DEFAULT_WAIT_SECONDS
    _is_local = False  # whether the server is known to see our files

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        **options: Unpack[ConnectionOptions],
    ) -> None:
        self._timeout = timeout_seconds(timeout)
        self._endpoint = Endpoint(address, options)
        self._channel = self._endpoint.open(grpc)
        self._stubs = Stubs(self._channel)

    @overload
    def generate(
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
    def generate(
        self,
        prompt: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        token_ids: Sequence[int] | None = None,
        n: int,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Reply]: ...

    def generate(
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
            return to_reply(self._call(self._stubs.inference.Generate, request, timeout))

        def call(method: Any, each: object, seconds: float | None) -> Awaitable[Any]:
            return response_of(self._call(method.future, each, seconds))

        requests, seconds = repeated_requests(request, n), timeout_seconds(timeout, self._timeout)
        return run_blocking(replies_to(requests, self._stubs, call, seconds))

    @overload
    def generate_many(
        self,
        inputs: Iterable[GenerateInput],
        *,
        n: None = None,
        return_exceptions: Literal[False] = False,
        timeout: float | None = None,
        **options: Unpack[ManyOptions],
    ) -> list[Reply]: ...

    @overload
    def generate_many(
        self,
        inputs: Iterable[GenerateInput],
        *,
        n: int | None = None,
        return_exceptions: bool = False,
        timeout: float | None = None,
        **options: Unpack[ManyOptions],
    ) -> list[Any]: ...

    def generate_many(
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
        max_running = self.info(timeout=timeout).limits.max_running
        start = partial(self._call, self._stubs.inference.Generate.future, timeout=timeout)
        return run_blocking(many.run(lambda each: response_of(start(each)), max_running, return_exceptions))

    def stream(
        self,
        prompt: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        token_ids: Sequence[int] | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Stream:
        """Like `generate`, but gives the reply as it is made. The server's errors come while reading."""
        request = generate_request(prompt, messages, token_ids, options)
        return Stream(self._call(self._stubs.inference.GenerateStream, request, timeout), self)

    def score(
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
        return prefills.to_scores(self._call(self._stubs.inference.Score, request, timeout))

    def classify(
        self,
        inputs: Sequence[ClassifyInput],
        *,
        timeout: float | None = None,
        **options: Unpack[ClassifyOptions],
    ) -> Classifications:
        """Classifies each input: a text, a pair of texts, a list of messages or a list of token ids."""
        request = prefills.classify_request(inputs, options)
        return prefills.to_classifications(self._call(self._stubs.inference.Classify, request, timeout))

    def embed(
        self, inputs: Sequence[EmbedInput], *, timeout: float | None = None, **options: Unpack[EmbedOptions]
    ) -> Embeddings:
        """Gives the vector of each input: a text or a list of token ids."""
        request = prefills.embed_request(inputs, options)
        return prefills.to_embeddings(self._call(self._stubs.inference.Embed, request, timeout))

    def tokenize(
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
        return to_tokenization(self._call(self._stubs.inference.Tokenize, request, timeout))

    def info(self, *, timeout: float | None = None) -> ModelInfo:
        """Describes the model, how it is run, and the server's defaults and limits."""
        request = pb.GetModelInfoRequest()
        return to_model_info(self._call(self._stubs.inference.GetModelInfo, request, timeout))

    def health(self, service: str = "", *, timeout: float | None = None) -> bool:
        """Whether `service` is SERVING: "" asks if the server is ready, "liveness" if it is alive."""
        return is_serving(self._call(self._stubs.health.Check, health_request(service), timeout))

    def load_adapter(
        self, name: str, source: str | os.PathLike[str], *, timeout: float | None = None
    ) -> Adapter:
        """Loads `source`, a folder on the server or a hub id, as `name`. It replaces any of that name."""
        request = load_adapter_request(name, source, self._is_local)
        response = self._admin_call(self._stubs.adapters.LoadAdapter, request, timeout)
        return to_adapter(response.adapter)

    def unload_adapter(self, name: str, *, timeout: float | None = None) -> None:
        """Removes an adapter. Requests that have begun still finish."""
        self._admin_call(self._stubs.adapters.UnloadAdapter, unload_adapter_request(name), timeout)

    def list_adapters(self, *, timeout: float | None = None) -> AdapterList:
        """Lists the adapters that requests can choose, and the limits on them."""
        request = adapters_pb2.ListAdaptersRequest()
        return to_adapter_list(self._admin_call(self._stubs.adapters.ListAdapters, request, timeout))

    def set_paused(self, paused: bool, *, timeout: float | None = None) -> None:
        """Stops or restarts generation. Requests are kept, and new ones wait."""
        self._admin_call(self._stubs.adapters.SetPaused, set_paused_request(paused), timeout)

    def reload(self, source: str | os.PathLike[str], *, timeout: float | None = None) -> ReloadedModel:
        """Serves `source`, a full checkpoint of the same shape. Requests that have begun finish as before."""
        request = reload_request(source, self._is_local)
        return to_reloaded_model(self._admin_call(self._stubs.adapters.ReloadModel, request, timeout))

    def close(self) -> None:
        """Closes the connection and cancels its open calls."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _call(
        self, method: Any, request: object, timeout: float | None, metadata: Metadata | None = None
    ) -> Any:
        metadata = self._endpoint.metadata if metadata is None else metadata
        with translated_errors():
            return method(request, timeout=timeout_seconds(timeout, self._timeout), metadata=metadata)

    def _admin_call(self, method: Any, request: object, timeout: float | None) -> Any:
        with explained_missing_adapter_service():
            return self._call(method, request, timeout, self._endpoint.admin_metadata())
