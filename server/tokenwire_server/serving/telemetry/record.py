"""The metadata of one call, for the request log, the metrics and the trace."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from tokenwire_server.api.limits import MAX_LABEL_BYTES
from tokenwire_server.api.prefill import PrefillSummary
from tokenwire_server.api.reply import Summary
from tokenwire_server.api.request import Envelope
from tokenwire_server.serving.memory.buffers import Reservation


@dataclass
class Record:
    """One call's metadata, filled in by the transport and the service as the call goes on."""

    method: str
    request_id: str
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    arrival: float = field(default_factory=time.monotonic)
    status: str = "OK"  # the name of a gRPC status
    invalid_field: str = ""
    key_name: str = ""  # the key's kind and its position in its file, such as "api-2"
    peer: str = ""  # the address and port of the connection's other end
    adapter: str = ""  # set only once the name is known to be loaded
    fingerprint: str | None = None  # of the model that the call is for, once that is known
    hold: int = 0  # names the adapter's version that the engine process keeps for the call's replies
    prompt_tokens: int = 0
    generated_tokens: int = 0
    first_token: float | None = None
    last_token: float | None = None
    summary: Summary | None = None
    prefill_summary: PrefillSummary | None = None  # replaces `summary` for Score, Classify and Embed
    received: bool = False  # whether the whole request has arrived
    reservation: Reservation = field(default_factory=Reservation)
    on_end: ExitStack = field(default_factory=ExitStack)  # shared by the records of a call's replies

    @property
    def tenant(self) -> str:
        """The unit of fair scheduling: the API key, or on a server without keys the connection."""
        return self.key_name or self.peer

    @property
    def principal(self) -> str:
        """The owner of memory quotas and prefix cache entries: the API key, or without keys the host.

        A client can open any number of connections, so those cannot bound it. Colons are replaced, since
        one separates the principal from the cache salt.
        """
        return self.key_name or self.peer.rpartition(":")[0].removeprefix("::ffff:").replace(":", "-")

    def envelope(self, adapter: str, cache_salt: str, deadline: float = math.inf) -> Envelope:
        return Envelope(
            self.request_id, adapter, cache_salt, self.principal, self.tenant, self.arrival, deadline
        )

    def metadata(self) -> dict[str, str | int | float]:
        """The fields that are known, under their names in the log line and the span."""
        summary = self.summary
        usage = summary.usage if summary else self.prefill_summary
        timings = summary.timings if summary else self.prefill_summary
        metadata = {
            "method": self.method,
            "request_id": self.request_id[:MAX_LABEL_BYTES],  # a longer id is refused, but still logged
            "status": self.status,
            "invalid_field": self.invalid_field or None,
            "key": self.key_name or None,
            "adapter": self.adapter or None,
            "fingerprint": self.fingerprint or None,
            "finish_reason": summary.finish_reason.name.lower() if summary else None,
            "prompt_tokens": self.prompt_tokens or None,
            "cached_prompt_tokens": usage.cached_prompt_tokens if usage else None,
            "completion_tokens": self.generated_tokens or None,
            "queue_seconds": round(timings.queue_seconds, 4) if timings else None,
            "first_token_seconds": round(self.first_token - self.arrival, 4) if self.first_token else None,
            "seconds": round(time.monotonic() - self.arrival, 4),
        }
        return {name: value for name, value in metadata.items() if value is not None}
