"""A rank after the first. It has no scheduler: it makes the calls that the first rank's runner makes."""

import gc
from collections.abc import Collection, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import torch

from tokenwire_server.api.errors import cause_of
from tokenwire_server.config.resources import return_freed_memory
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import Batch
from tokenwire_server.hf.direct import read_directly
from tokenwire_server.hf.saved import open_model
from tokenwire_server.models import gpu
from tokenwire_server.models.files.checkpoint_sources import CheckpointSources
from tokenwire_server.models.lora.low_rank import Updates
from tokenwire_server.models.spec import ModelSpec
from tokenwire_server.models.weights.calibration import Calibration
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.parallel.collectives import Group
from tokenwire_server.runners.torch.parallel.decoder import ShardedDecoder
from tokenwire_server.runners.torch.peaks import largest_activation
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.parallel.channel import Failure, receive

if TYPE_CHECKING:
    from tokenwire_server.runners.torch.graph_inputs import Bucket


class Follower:
    def __init__(self, rank: int, meeting_file: int) -> None:
        self._rank, self._meeting_file = rank, meeting_file
        self._adapters: dict[int, PlacedAdapter] = {}

    def serve(self, connection: Connection) -> None:
        """Until a call fails that has no answer to say so in. The ranks are then out of step."""
        while True:
            for name, arguments, is_answered in receive(connection, self._adapters):
                try:
                    answer = getattr(self, name)(*arguments)
                except Exception as error:
                    answer = Failure(cause_of(error))
                    if not is_answered:
                        return connection.send((False, answer))
                if is_answered:
                    connection.send((True, answer))

    def open(
        self,
        config: Config,
        sources: CheckpointSources,
        calibration: Calibration,
        devices: Sequence[torch.device],
        threads: int,
    ) -> None:
        self._device = devices[self._rank]
        torch.set_num_threads(threads)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        own = replace(config, device=str(self._device), tensor_parallel=1, predecessor=None)
        _, self._weights, _ = read_directly(open_model(sources, own), calibration)

    def meet(self, ranks: int) -> None:
        self._group = Group(self._meeting_file, self._rank, ranks, self._device)

    def drop_runner(self) -> None:
        vars(self).pop("_runner", None)
        vars(self).pop("_graphs", None)
        gc.collect()
        torch.cuda.empty_cache()

    def build(self, spec: ModelSpec, dtype: torch.dtype, dense: Sequence[str], use_kernels: bool) -> None:
        self.drop_runner()
        weights = self._weights.cast(dtype).dequantized(*dense)
        self._runner = TorchRunner(ShardedDecoder(spec, weights, use_kernels, self._group))
        torch.cuda.empty_cache()
        return_freed_memory()

    def find_peak(self, tokens: Sequence[int]) -> None:
        self._peak = largest_activation(self._runner.model, tokens)

    def peak(self) -> float:
        return self._peak

    def free_bytes(self) -> int:
        return gpu.free_bytes(self._device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def place(self, number: int, updates: Updates) -> None:
        self._adapters[number] = self._runner.prepare(updates)

    def forget(self, number: int) -> None:
        self._adapters.pop(number, None)

    def use_kernels(self, context_tokens: int) -> None:
        self._runner.use_kernels(context_tokens, None)

    def allocate(self, block_count: int, state_count: int, window_count: int) -> None:
        vars(self).pop("_graphs", None)
        self._runner.allocate(block_count, state_count, window_count)

    def forward(self, batch: Batch) -> None:
        self._runner.forward(_without_placeholders(batch))

    def new_graphs(
        self, largest: "Bucket", context_tokens: int, adapters: Collection[PlacedAdapter | None]
    ) -> None:
        self._graphs = self._runner.new_graphs(largest, context_tokens, adapters)

    def capture(self, buckets: Sequence["Bucket"]) -> None:
        self._graphs.add(buckets, check=lambda: None)

    def discard(self, buckets: Sequence["Bucket"]) -> None:
        self._graphs.discard(buckets)
        torch.cuda.empty_cache()

    def replay(self, bucket: "Bucket", batch: Batch) -> None:
        self._graphs.replay(bucket, _without_placeholders(batch))


def _without_placeholders(batch: Batch) -> Batch:
    """The first rank's tokens replace these in the forward pass."""
    return replace(batch, token_ids=batch.token_ids.clip(min=0))
