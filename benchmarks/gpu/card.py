"""The card's name and its idle share, from NVML, which sees every server alike."""

import ctypes
import os
import statistics
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.gpu.run import CheckError

_SAMPLE_SECONDS = 0.1


class Card:
    """The first card that CUDA_VISIBLE_DEVICES leaves."""

    def __init__(self) -> None:
        self._nvml, self._handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        self._call("nvmlInitWithFlags", 0)
        first = (os.environ.get("CUDA_VISIBLE_DEVICES") or "0").partition(",")[0]
        if first.isdigit():
            self._call("nvmlDeviceGetHandleByIndex_v2", int(first), ctypes.byref(self._handle))
        else:
            self._call("nvmlDeviceGetHandleByUUID", first.encode(), ctypes.byref(self._handle))
        name = ctypes.create_string_buffer(96)
        self._call("nvmlDeviceGetName", self._handle, name, len(name))
        self.name = name.value.decode()

    def busy_percent(self) -> int | None:
        """How much of NVML's last period had a kernel running. A MIG instance gives none."""
        rates = (ctypes.c_uint * 2)()
        return None if self._nvml.nvmlDeviceGetUtilizationRates(self._handle, rates) else int(rates[0])

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._nvml, function)(*arguments):
            raise CheckError(f"{function} gave error {status}")

    @contextmanager
    def sampled(self, samples: list[int]) -> Iterator[None]:
        done = threading.Event()

        def sample() -> None:
            while not done.wait(_SAMPLE_SECONDS) and (percent := self.busy_percent()) is not None:
                samples.append(percent)

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield
        finally:
            done.set()
            sampler.join()


def idle_share(samples: list[int]) -> float | None:
    """From the later half of the samples: each looks back up to a second, so the first predate the load."""
    return 1 - statistics.fmean(samples[len(samples) // 2 :]) / 100 if samples else None
