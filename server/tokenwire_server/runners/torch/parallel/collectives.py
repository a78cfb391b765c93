"""The collectives between ranks: NCCL on cards and gloo on a CPU, both on this machine alone."""

import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

# A rank waits this long for another to load its shard. While serving, --stuck-seconds comes first.
_TIMEOUT = timedelta(hours=1)
_ABORT_SECONDS = 1


def launch(collective: Callable[..., Any], *tensors: Any) -> None:
    """On a card this only queues it, so that a graph can hold it."""
    collective(*tensors).wait()


class Group:
    """It is no default process group, which libraries such as transformers would find and use."""

    def __init__(self, meeting_file: int, rank: int, ranks: int, device: torch.device) -> None:
        """`meeting_file` is a descriptor that all ranks share. Returns once they have all called it."""
        self.rank, self.ranks = rank, ranks
        backends: Any = torch.distributed
        store = backends.FileStore(f"/proc/self/fd/{meeting_file}", ranks)
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            kind, options = backends.ProcessGroupNCCL, backends.ProcessGroupNCCL.Options()
        else:
            kind, options = backends.ProcessGroupGloo, backends.ProcessGroupGloo._Options()
            options._devices = [kind.create_device(hostname="127.0.0.1")]
        options._timeout = _TIMEOUT
        self._backend = kind(store, rank, ranks, options)
        # NCCL connects at its first collective, and would wait there for a rank that died while loading.
        self.sum(torch.zeros(1, device=device))

    def abort(self) -> None:
        """End the collectives that wait for a dead rank, which NCCL does not notice."""
        # It does not return while a CUDA graph holds one of them.
        (aborting := threading.Thread(target=self._backend.abort, name="abort", daemon=True)).start()
        aborting.join(_ABORT_SECONDS)

    def sum(self, x: Tensor) -> Tensor:
        """It may overwrite `x`."""
        launch(self._backend.allreduce, [x := x.contiguous()])
        return x

    def of_first(self, x: Tensor) -> Tensor:
        launch(self._backend.broadcast, [x := x.clone()])
        return x

    def stacked(self, x: Tensor) -> Tensor:
        """[ranks, ...]"""
        stack = x.new_empty(self.ranks, *x.shape)
        launch(self._backend.allgather, [[*stack]], [x.contiguous()])
        return stack
