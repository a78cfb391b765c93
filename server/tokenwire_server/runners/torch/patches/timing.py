"""Times work on a GPU as a CUDA graph runs it. Launched from Python, a small kernel would time Python."""

from collections.abc import Callable
from time import perf_counter

import torch

from tokenwire_server.models import gpu

_REPLAYS = 3


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recorder = gpu.GraphRecorder(device)
        self._graphs: list[Callable[[], None]] = []  # the recorder's pool would go with the last of them

    def seconds(self, work: Callable[[], None]) -> float:
        """The shortest of a few replays."""
        self._graphs.append(replay := self._recorder.record(work))
        times = []
        with gpu.selected(self._device):
            for _ in range(_REPLAYS):
                torch.cuda.synchronize(self._device)
                start = perf_counter()
                replay()
                torch.cuda.synchronize(self._device)
                times.append(perf_counter() - start)
        return min(times)
