"""The life cycle of a request in a backend, whether or not it generates tokens."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from tokenwire_server.api.errors import DeadlineError, InternalError, NonFiniteLogitsError, RequestError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Request
from tokenwire_server.decoding.sampler_io import Logits

log = logging.getLogger(__name__)

# Called on the backend's thread, so it must not block.
Deliver = Callable[[Chunk | RequestError], None]


def _is_out_of_memory(error: BaseException) -> bool:
    """Whether this is an out-of-memory error. torch has a class for it on a GPU, only a message on a CPU."""
    by_torch = type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    return by_torch or isinstance(error, MemoryError)


class Job(ABC):
    """One request in a backend. Unless it is cancelled, it ends with exactly one last chunk or one error."""

    def __init__(self, request: Request, deliver: Deliver) -> None:
        self.request = request
        self.tenant, self.deadline = request.envelope.tenant, request.envelope.deadline
        self.over = False  # whether nothing more needs to be computed
        self.scoring_prompt = True  # whether it still needs the logits of prompt tokens
        self.first_scored_row = 0  # the first position of those
        self.started: float | None = None
        self.cached_tokens = 0
        self.on_start: Callable[[], None] = lambda: None
        self._deliver = deliver
        self._ended = False

    @abstractmethod
    def score_prompt(self, rows: Logits, position: int) -> Chunk:
        """Take the prompt's logits from `position` on. Rows that it has already seen are skipped."""

    def start(self, cached_tokens: int = 0) -> None:
        """Record when work began. Resuming after a preemption changes nothing."""
        if self.started is None:
            self.started, self.cached_tokens = time.monotonic(), cached_tokens
            self.on_start()

    def cancel(self) -> None:
        self._ended = self.over = True

    def end_if_late(self) -> None:
        """End the job if its deadline has passed. The transport does too, but a busy event loop may lag."""
        if not self.over and time.monotonic() >= self.deadline:
            self.fail(DeadlineError())

    def emit(self, chunk: Chunk) -> None:
        if not self._ended:
            if chunk.summary is not None:
                self._ended = self.over = True
            self._deliver(chunk)

    def fail(self, error: BaseException) -> None:
        if self._ended:
            return
        self._ended = self.over = True
        request_id = self.request.envelope.request_id
        if isinstance(error, RequestError):
            self._deliver(error.with_traceback(None))
        elif isinstance(error, NonFiniteLogitsError):
            log.error("request %r failed: %s", request_id, error)
            self._deliver(InternalError(request_id, str(error)))
        elif _is_out_of_memory(error):
            log.error("request %r ran out of memory", request_id, exc_info=error)
            self._deliver(InternalError(request_id, "the server ran out of memory for it"))
        else:
            log.error("request %r failed", request_id, exc_info=error)
            self._deliver(InternalError(request_id))
