"""A model on its way into several ranks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenwire_server.config.settings import Config
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.models.lora.low_rank import base_layers
from tokenwire_server.models.sharding import Shard
from tokenwire_server.models.spec import ModelSpec
from tokenwire_server.models.weights import dense, moved, mxfp4
from tokenwire_server.runners.torch.parallel.decoder import ShardedDecoder
from tokenwire_server.runners.torch.peaks import largest_activation
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.candidates import SpecCandidate
from tokenwire_server.startup.parallel.processes import FollowerProcesses


class ShardedCandidate(SpecCandidate):
    def __init__(self, checkpoint: Checkpoint, devices: Sequence[torch.device]) -> None:
        super().__init__(checkpoint)
        self._devices = devices
        Shard(self.spec(whole=True), self.weights, 0, len(devices))  # refuses a size before any rank starts
        self.followers = FollowerProcesses(len(devices))

    def open_ranks(self, config: Config) -> None:
        metadata, threads = self.checkpoint.metadata, max(1, torch.get_num_threads() // len(self._devices))
        torch.set_num_threads(threads)
        self.followers.ask("open", config, metadata.sources, metadata.calibration, self._devices, threads)
        self.followers.meet(self._devices[0])

    def new_runner(self, use_kernels: bool, whole: bool) -> TorchRunner:
        return self._runner(self.spec(whole), self.dense_formats(use_kernels), use_kernels)

    def _runner(self, spec: ModelSpec, formats: Sequence[str], use_kernels: bool) -> TorchRunner:
        weights, layers = self.weights.dequantized(*formats), base_layers(spec, self.weights, self._dense_at)
        with self.followers.repeating("build", spec, self.dtype, formats, use_kernels):
            model = ShardedDecoder(spec, weights, use_kernels, self.followers.group, layers)
            return TorchRunner(model, self.followers)

    def largest_activation(self) -> float:
        model = self._runner(self.spec(whole=True), [mxfp4.KIND], use_kernels=False).model
        with self.followers.repeating("find_peak", self.tokens):
            own = largest_activation(model, self.tokens)
        peaks = [own, *self.followers.ask("peak")]
        return math.nan if any(map(math.isnan, peaks)) else max(peaks)

    def _dense_at(self, path: str) -> Tensor:
        """No rank holds a whole layer, so a DoRA's norms come from the files."""
        weight = dense(moved(self.weights.entry(path).read(), "cpu"))
        self.checkpoint.metadata.stamps.check_unchanged()
        return weight
