"""Two threads that each run forward passes on half of the CPU's compute threads.

A small model's pass is short operations with Python between them. One pass on all cores leaves all but one
idle in those gaps, and stops whole whenever the event loop takes a core. Two passes fill each other's gaps.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue

import torch

_LANES = 2


class Lanes:
    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._changed = threading.Condition()
        self.busy = 0
        total, ready = torch.get_num_threads(), threading.Barrier(_LANES + 1)
        self.threads = [
            threading.Thread(
                target=self._serve, args=((total + n) // _LANES, ready), name="lane", daemon=True
            )
            for n in range(_LANES)
        ]
        for thread in self.threads:
            thread.start()
        ready.wait()
        torch.set_num_threads(total)  # a thread keeps its own count, but the last one set is new threads' too

    def wait_for_one(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.busy < _LANES)

    def start(self, work: Callable[[], None]) -> None:
        """Hand `work`, which must not raise, to a lane as soon as one is free. Only one thread calls this."""
        self.wait_for_one()
        with self._changed:
            self.busy += 1
        self._work.put(work)

    def close(self) -> None:
        for _ in self.threads:
            self._work.put(None)

    def _serve(self, threads: int, ready: threading.Barrier) -> None:
        torch.get_num_threads()  # torch sets a thread up at its first call, which would undo the next line
        torch.set_num_threads(threads)
        ready.wait()
        while work := self._work.get():
            work()
            del work  # an idle lane must not keep its last inputs and their adapter alive
            with self._changed:
                self.busy -= 1
                self._changed.notify()
