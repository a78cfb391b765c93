"""A runner's calls to CUDA, kept together so that the rest of the GPU path runs on any device."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray

from tokenwire_server.api.errors import DeviceLostError


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def is_ampere_or_newer(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def has_fp8(device: torch.device) -> bool:
    """Whether it has FP8 tensor cores, as Ada and newer cards do."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Make it the thread's current device, which Triton and CUDA graphs use wherever their tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def upload(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy to the device through pinned memory. A pageable copy would wait for all queued work."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def upload_into(target: torch.Tensor, values: NDArray[Any]) -> None:
    """`upload`, into a tensor that stays in place. The caller may change `values` at once."""
    source = torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.device.type == "cuda" else source, non_blocking=True)


def download(tensor: torch.Tensor) -> Callable[[], list[Any]]:
    """Queue a copy to the host. The function returned waits for that copy, and for no later work."""
    if tensor.device.type != "cuda":
        return tensor.clone().tolist
    copy, copied = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True), torch.cuda.Event()
    copy.copy_(tensor, non_blocking=True)
    copied.record(torch.cuda.current_stream(tensor.device))

    def wait() -> list[Any]:
        copied.synchronize()
        return copy.tolist()

    return wait


def free_bytes(device: torch.device) -> int:
    """The device's free memory. torch's cached blocks count as used."""
    return torch.cuda.mem_get_info(device)[0]


def held_bytes(device: torch.device) -> int:
    """The device's memory that torch holds for this process, with its cached blocks."""
    return torch.cuda.memory_reserved(device)


def check_usable(devices: Iterable[torch.device]) -> None:
    """Raise DeviceLostError after a sticky CUDA error, such as an illegal address."""
    for device in filter(is_gpu, devices):
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise DeviceLostError(f"{device} has failed for good: {cause}") from error


class GraphRecorder:
    """Captures CUDA graphs. They share a memory pool, so each must write to a tensor made beforehand."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Capture the work, and return the function that replays it on the same memory."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            # This run warms up, and finds a model that waits for the device before that spoils a capture.
            with _waiting_forbidden():
                work()
            with (
                _no_collection(),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                work()
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause garbage collection, since freeing an old graph would spoil the capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def _waiting_forbidden() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
