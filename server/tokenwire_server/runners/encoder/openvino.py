"""Runs an Encoder's OpenVINO graph on a CPU, where a pass is one call without the GIL."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tokenwire_server.decoding.sampler_io import Logits
from tokenwire_server.models.encoder import Dense, Encoder, PackedInputs
from tokenwire_server.runners.encoder.base import EncoderRunner
from tokenwire_server.runners.encoder.openvino_graph import Graph, compiled, graph_inputs

# A pass's inputs times its longest. More would push the activations out of the cache.
_MOST_CELLS = 2048


class OpenVinoEncoder(EncoderRunner):
    def __init__(self, encoder: Encoder, dtype: torch.dtype, peaks: Mapping[Dense, Tensor] | None) -> None:
        """With the `peaks` of a sample text, the layers multiply in int8."""
        super().__init__(encoder)
        self._request = compiled(Graph(encoder, peaks).model(), dtype, torch.get_num_threads())

    def passes(self, lengths: Sequence[int]) -> list[range]:
        cuts = [0]
        for index, length in enumerate(lengths):
            if index > cuts[-1] and (index + 1 - cuts[-1]) * length > _MOST_CELLS:
                cuts.append(index)
        return [*map(range, cuts, [*cuts[1:], len(lengths)])]

    def _rows(self, inputs: PackedInputs) -> Logits:
        rows: Logits = self._request.infer(graph_inputs(inputs))[0]
        return rows
