"""An Encoder on a GPU, where a small pass is a CUDA graph and so costs one launch from Python."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from tokenwire_server.decoding.sampler_io import Logits
from tokenwire_server.models import gpu
from tokenwire_server.models.encoder import Encoder, PackedInputs
from tokenwire_server.runners.encoder.plain import Attend, TorchEncoder

# The rows of each graph. A larger pass has enough work on the device to hide its launches.
BUCKETS = (32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)


class GraphedEncoder(TorchEncoder):
    """A graph's spare rows belong to no input, and its spare inputs have no rows."""

    @torch.inference_mode()
    def __init__(self, encoder: Encoder, attend: Attend, max_running: int) -> None:
        super().__init__(encoder, attend)
        self._ids = torch.zeros(3, BUCKETS[-1], dtype=torch.int32, device=self._device)
        self._spans = torch.zeros(2, max_running, dtype=torch.int32, device=self._device)
        last = encoder.classifier[-1] if encoder.classifier else encoder.layers[-1].down
        self._output = torch.zeros(BUCKETS[-1], len(last.bias), device=self._device)
        recorder = gpu.GraphRecorder(self._device)
        # The smaller graphs fit in the memory of the largest, if that comes first.
        self._replays: dict[int, Callable[[], None]] = {
            rows: recorder.record(partial(self._work, rows)) for rows in reversed(BUCKETS)
        }

    def _work(self, rows: int) -> None:
        result = self._forward(self._ids[:, :rows], self._spans[:, :rows])
        self._output[: len(result)].copy_(result)

    @torch.inference_mode()
    def _rows(self, inputs: PackedInputs) -> Logits:
        tokens, count = inputs.ids.shape[1], len(inputs.lengths)
        if tokens > BUCKETS[-1] or count > self._spans.shape[1]:
            return super()._rows(inputs)
        spans = np.stack([inputs.starts, inputs.lengths])
        for buffer, values in ((self._ids, inputs.ids), (self._spans, spans)):
            gpu.upload_into(buffer, np.pad(values, ((0, 0), (0, buffer.shape[1] - values.shape[1]))))
        with gpu.selected(self._device):
            self._replays[next(rows for rows in BUCKETS if rows >= tokens)]()
        return self._output[: count if self._first_token_only else tokens].to("cpu", copy=True).numpy()
