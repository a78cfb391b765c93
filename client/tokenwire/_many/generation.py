"""`generate_many`, which both clients run on asyncio."""

import logging
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tokenwire._errors import (
    DeadlineExceededError,
    InternalError,
    InvalidRequestError,
    NotFoundError,
    TokenwireError,
)
from tokenwire._many.ordered import run_in_order
from tokenwire._many.retries import Retries
from tokenwire._options import MAX_CONCURRENCY, GenerateOptions, ManyOptions
from tokenwire._results import Reply
from tokenwire._wire.requests import check_keywords, generate_request, repeated_requests
from tokenwire._wire.responses import to_reply
from tokenwire._wire.values import as_double, as_int32, wrong_type
from tokenwire.v1 import inference_pb2 as pb

log = logging.getLogger("tokenwire")

DEFAULT_WAIT_SECONDS = 60.0
_OWN_KEYWORDS = ManyOptions.__annotations__.keys() - GenerateOptions.__annotations__.keys()
# Any other error, such as a wrong key or a server that stays away, would fail every input.
_ERRORS_OF_ONE_INPUT = (InvalidRequestError, NotFoundError, InternalError, DeadlineExceededError)


class ManyReplies:
    """Builds every request first, so that a mistake in the last input costs no work."""

    def __init__(self, inputs: object, n: int | None, keywords: Mapping[str, Any], wait: float) -> None:
        if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
            raise wrong_type("inputs", "a list of inputs", inputs)
        check_keywords(keywords, ManyOptions.__annotations__, inputs=["n", "return_exceptions"])
        own = {name: keywords[name] for name in _OWN_KEYWORDS if keywords.get(name) is not None}
        self._concurrency = as_int32("concurrency", own["concurrency"]) if "concurrency" in own else None
        if self._concurrency is not None and not 1 <= self._concurrency <= MAX_CONCURRENCY:
            raise ValueError(f"concurrency must be from 1 to {MAX_CONCURRENCY}, not {self._concurrency}")
        if not (wait := as_double("wait", own.get("wait", wait))) >= 0:
            raise ValueError(f"wait must be at least 0 seconds, not {wait}")
        self._retries = Retries(wait, log.warning)
        self._shows_progress = own.get("progress", _is_watched())
        self._n = n
        options = {name: value for name, value in keywords.items() if name not in _OWN_KEYWORDS}
        self._requests: list[tuple[int, pb.GenerateRequest]] = []
        for index, each in enumerate(inputs):
            with _noted(index):
                request = _request(each, options)
            self._requests += [(index, one) for one in repeated_requests(request, 1 if n is None else n)]

    async def run(
        self,
        generate: Callable[[pb.GenerateRequest], Awaitable[pb.GenerateResponse]],
        max_running: int,
        return_exceptions: bool,
    ) -> list[Any]:
        from tqdm import tqdm  # slow to import

        async def reply_to(numbered: tuple[int, pb.GenerateRequest]) -> Reply | TokenwireError:
            index, request = numbered
            reply: Reply | TokenwireError
            try:
                with _noted(index):
                    reply = to_reply(await self._retries.call(lambda: generate(request)))
            except _ERRORS_OF_ONE_INPUT as error:
                if not return_exceptions:
                    raise
                reply = error
            bar.update()
            return reply

        concurrency = self._concurrency or min(max_running, MAX_CONCURRENCY)
        replies: list[Reply | TokenwireError] = []
        with tqdm(total=len(self._requests), unit="reply", disable=not self._shows_progress) as bar:
            await run_in_order(self._requests, reply_to, concurrency, replies.append)
        if self._n is None:
            return replies
        return [replies[start : start + self._n] for start in range(0, len(replies), self._n)]


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def _noted(index: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, TokenwireError) as error:
        error.add_note(f"for inputs[{index}]")
        raise


def _request(given: Any, options: Mapping[str, Any]) -> pb.GenerateRequest:
    if isinstance(given, str):
        given = {"prompt": given}
    elif isinstance(given, bytes) or not isinstance(given, Iterable):
        raise wrong_type("an input", "text, messages, token ids or a dict of keywords", given)
    elif not isinstance(given, Mapping):
        items = list(given)
        given = {"messages" if items and isinstance(items[0], Mapping) else "token_ids": items}
    elif "n" in given:
        raise TypeError("n is one number for all inputs; give it to generate_many")
    keywords = {**options, **{name: value for name, value in given.items() if value is not None}}
    prompt, messages, token_ids = (keywords.pop(name, None) for name in ("prompt", "messages", "token_ids"))
    return generate_request(prompt, messages, token_ids, keywords)
