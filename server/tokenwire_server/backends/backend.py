"""What the service needs from a backend."""

from typing import Protocol

from tokenwire_server.decoding.job import Job

# A step cannot be interrupted, and a long one must not hold up the exit.
CLOSE_SECONDS = 3.0


class Backend(Protocol):
    def submit(self, job: Job) -> None:
        """Queue a job without blocking. The backend drops it soon after it is over."""

    @property
    def alive(self) -> bool:
        """Whether submitted jobs will be worked on."""

    def close(self) -> None:
        """Stop, and wait up to CLOSE_SECONDS for the threads. The caller has cancelled every open job."""
