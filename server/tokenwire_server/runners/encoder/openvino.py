"""Runs an Encoder's OpenVINO graph on a CPU, where a pass is one call without the GIL."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenwire_server.decoding.sampler_io import Logits
from tokenwire_server.models.encoder import Dense, Encoder, PackedInputs
from tokenwire_server.runners.encoder.base import EncoderRunner
from tokenwire_server.runners.encoder.openvino_graph import Graph, compiled, graph_inputs

# A pass's inputs times its longest. More would push the activations out of the cache.
_MOST_CELLS = 2048
# Threads wait for each other after each of a small model's short operations. Two streams that each take half
# of the inputs and of the threads wait less, for one more copy of the weights.
_MOST_HALVED_WEIGHTS = 2**27
_LEAST_HALVED_TOKENS = 64
_MOST_UNEVEN = 1.25


class OpenVinoEncoder(EncoderRunner):
    def __init__(self, encoder: Encoder, dtype: torch.dtype, peaks: Mapping[Dense, Tensor] | None) -> None:
        """With the `peaks` of a sample text, the layers multiply in int8."""
        super().__init__(encoder)
        model, threads = Graph(encoder, peaks).model(), torch.get_num_threads()
        [self._whole] = compiled(model, dtype, threads)
        linears = (
            each for layer in encoder.layers for each in (layer.qkv, layer.output, layer.up, layer.down)
        )
        halves = threads % 2 == 0 and sum(each.weight.numel() for each in linears) <= _MOST_HALVED_WEIGHTS
        self._streams: list[Any] = compiled(model, dtype, threads, streams=2) if halves else []

    def passes(self, lengths: Sequence[int]) -> list[range]:
        cuts = [0]
        for index, length in enumerate(lengths):
            if index > cuts[-1] and (index + 1 - cuts[-1]) * length > _MOST_CELLS:
                cuts.append(index)
        return [*map(range, cuts, [*cuts[1:], len(lengths)])]

    def run(
        self, token_ids: Sequence[Sequence[int]], type_ids: Sequence[Sequence[int]], adapter: None = None
    ) -> list[Logits]:
        if not (halves := self._streams and _even_halves([*map(len, token_ids)])):
            return super().run(token_ids, type_ids)
        first, second = (
            self._packed([token_ids[n] for n in half], [type_ids[n] for n in half]) for half in halves
        )
        self._streams[0].start_async(graph_inputs(first))
        try:
            later = self._unpacked(second, self._streams[1].infer(graph_inputs(second))[0])
        finally:
            self._streams[0].wait()
        outputs = [*self._unpacked(first, self._streams[0].results[0]), *later]
        return [outputs[place] for place in np.argsort([*halves[0], *halves[1]])]

    def _rows(self, inputs: PackedInputs) -> Logits:
        rows: Logits = self._whole.infer(graph_inputs(inputs))[0]
        return rows


def _even_halves(lengths: Sequence[int]) -> list[list[int]]:
    """The inputs' indices in two groups of about as many tokens, or no groups if that would not pay."""
    halves: list[list[int]] = [[], []]
    totals = [0, 0]
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        lighter = totals.index(min(totals))
        halves[lighter].append(index)
        totals[lighter] += lengths[index]
    return halves if sum(totals) >= _LEAST_HALVED_TOKENS and max(totals) <= _MOST_UNEVEN * min(totals) else []
