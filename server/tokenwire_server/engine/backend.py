"""What the service needs from a backend."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # the front end imports this module, and must not load samplers or grammars
    from tokenwire_server.decoding.job import Job

# How long `close` waits. A step cannot be interrupted, and a long one must not hold up the exit.
CLOSE_SECONDS = 3.0


@dataclass(frozen=True)
class EngineStats:
    running: int = 0
    cache_usage: float = 0.0  # the fraction that requests hold; unreferenced cached blocks count as free
    preemptions: int = 0


@dataclass(frozen=True)
class Status:
    """A backend's properties at one moment."""

    alive: bool = True
    stalled_seconds: float = 0.0
    stats: EngineStats = EngineStats()


class Backend(Protocol):
    def submit(self, job: "Job") -> None:
        """Queue a job without blocking. The backend drops it soon after it is over."""

    @property
    def alive(self) -> bool:
        """Whether submitted jobs will be worked on."""

    @property
    def stalled_seconds(self) -> float:
        """How long the backend has had work without making progress. A long queue does not count."""

    @property
    def stats(self) -> EngineStats:
        """Statistics for metrics. Read from another thread, they may be a step out of date."""

    def close(self) -> None:
        """Stop, and wait up to CLOSE_SECONDS for the threads. The caller has cancelled every open job."""
