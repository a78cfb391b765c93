"""The blocking client."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

import grpc

from tokenwire._address import DEFAULT_ADDRESS, checked_address
from tokenwire._connection import CHANNEL_OPTIONS, Stubs, timeout_seconds
from tokenwire._options import GenerateOptions
from tokenwire._requests import generate_request, health_request, tokenize_request
from tokenwire._responses import is_serving, to_model_info, to_reply, to_tokenization
from tokenwire._results import ModelInfo, Reply, Tokenization
from tokenwire._status import translated_errors
from tokenwire._streams import Stream
from tokenwire.v1 import inference_pb2 as pb


class Client:
    """A connection to a tokenwire server, opened by the first call. Threads may share it.

    `timeout` is the seconds that a whole call may take, unless the call gives its own. None is no limit.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, *, timeout: float | None = None) -> None:
        self._timeout = timeout_seconds(timeout)
        self._channel = grpc.insecure_channel(checked_address(address), CHANNEL_OPTIONS)
        self._stubs = Stubs(self._channel)

    def generate(
        self,
        prompt: str | None = None,
        *,
        messages: Sequence[Mapping[str, str]] | None = None,
        token_ids: Sequence[int] | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Reply:
        """Returns the whole reply to exactly one of `prompt` (raw text), `messages` and `token_ids`."""
        request = generate_request(prompt, messages, token_ids, options)
        return to_reply(self._call(self._stubs.inference.Generate, request, timeout))

    def stream(
        self,
        prompt: str | None = None,
        *,
        messages: Sequence[Mapping[str, str]] | None = None,
        token_ids: Sequence[int] | None = None,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Stream:
        """Like `generate`, but gives the reply as it is made. The server's errors come while reading."""
        request = generate_request(prompt, messages, token_ids, options)
        return Stream(self._call(self._stubs.inference.GenerateStream, request, timeout))

    def tokenize(
        self,
        prompt: str | None = None,
        *,
        messages: Sequence[Mapping[str, str]] | None = None,
        token_ids: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> Tokenization:
        """Shows the tokens and the text that `generate` would give the model."""
        request = tokenize_request(prompt, messages, token_ids)
        return to_tokenization(self._call(self._stubs.inference.Tokenize, request, timeout))

    def info(self, *, timeout: float | None = None) -> ModelInfo:
        """Describes the model, how it is run, and the server's defaults and limits."""
        request = pb.GetModelInfoRequest()
        return to_model_info(self._call(self._stubs.inference.GetModelInfo, request, timeout))

    def health(self, service: str = "", *, timeout: float | None = None) -> bool:
        """Whether `service` is SERVING: "" asks if the server is ready, "liveness" if it is alive."""
        return is_serving(self._call(self._stubs.health.Check, health_request(service), timeout))

    def close(self) -> None:
        """Closes the connection and cancels its open calls."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        with translated_errors():
            return method(request, timeout=timeout_seconds(timeout, self._timeout))
