"""An engine process whose CUDA graphs compute nothing, and each take a simulated device STEP_SECONDS.

All of the host's work on a GPU is real but the calls into CUDA: the scheduler, the tables, the graphs'
inputs, the text and the link. The steps are counted in the file that STEPS_VARIABLE names.
"""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np

from tokenwire_server import engine_main
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.engine import Engine
from tokenwire_server.engine.scheduler import Scheduler
from tokenwire_server.serving.adapter_registry import Deployment

if TYPE_CHECKING:
    from torch import Tensor

STEP_SECONDS = 0.007
STEPS_VARIABLE = "SIMULATED_STEPS_FILE"
_STEP_TOKENS = 1024  # as on a GPU
_ORDINARY_TOKEN = 299


class _Device:
    """A stream that runs its graphs in order, and begins each as soon as it is free."""

    def __init__(self) -> None:
        self._free_at = 0.0
        self._steps = np.memmap(os.environ[STEPS_VARIABLE], np.int64, "r+")

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        return self._replay

    def download(self, tensor: "Tensor") -> Callable[[], list[Any]]:
        ready, values = self._free_at, tensor.clone()

        def wait() -> list[Any]:
            time.sleep(max(0, ready - time.monotonic()))
            return values.tolist()

        return wait

    def _replay(self) -> None:
        self._free_at = max(self._free_at, time.monotonic()) + STEP_SECONDS
        self._steps[0] += 1


def _deploy(config: Config) -> Deployment:
    os.environ["TRITON_INTERPRET"] = "1"  # the kernels still run once, to show their shapes
    deployment = engine_main.load(config)
    from tokenwire_server.models import gpu
    from tokenwire_server.runners.torch.graphs import decode_buckets, mixed_buckets

    plain, execution, device = deployment.backend, deployment.info.execution, _Device()
    assert isinstance(plain, Engine)
    plain.close()
    runner: Any = plain.runner
    mock.patch.multiple(
        gpu, is_gpu=lambda _: True, GraphRecorder=lambda _: device, download=device.download
    ).start()
    runner.use_kernels(32, deployment.info.vocab_size)
    adapter = deployment.adapter_registry.preparer(config.adapter[0][0]).adapter
    assert adapter
    buckets = [*decode_buckets(execution.max_running), *mixed_buckets(execution.max_running, _STEP_TOKENS)]
    runner.graphs = runner.new_graphs(buckets[-1], execution.context_tokens, [None, adapter.weights])
    runner.graphs.add(buckets, lambda: runner.sampler.tokens.fill_(_ORDINARY_TOKEN))
    engine = Engine(
        runner, Scheduler(plain.scheduler.cache, execution.max_running, _STEP_TOKENS), overlap=True
    )
    engine.start()
    return replace(deployment, backend=engine)


if __name__ == "__main__":
    engine_main.main(_deploy)
