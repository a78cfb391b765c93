"""An Encoder in plain torch, on any device. It is the reference of the other runners."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenwire_server.decoding.sampler_io import Logits
from tokenwire_server.models import gpu
from tokenwire_server.models.encoder import Activation, Dense, Encoder, LayerNorm, PackedInputs
from tokenwire_server.runners.encoder.base import EncoderRunner

# Takes rows of queries, keys and values; the spans, as a row of starts and one of lengths; heads; any bias.
Attend = Callable[[Tensor, Tensor, int, Tensor | None], Tensor]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "tanh": torch.tanh,
}


def plain_attention(qkv: Tensor, spans: Tensor, heads: int, relative_bias: Tensor | None) -> Tensor:
    outputs = []
    for rows in qkv.split(spans[1].tolist()):
        bias = None
        if relative_bias is not None:
            columns = torch.arange(len(rows), device=qkv.device)
            bias = relative_bias[:, columns - columns[:, None] + relative_bias.shape[1] // 2]
        queries, keys, values = rows.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
        outputs.append(functional.scaled_dot_product_attention(queries, keys, values, bias).transpose(0, 1))
    return torch.cat(outputs).flatten(1)


class TorchEncoder(EncoderRunner):
    def __init__(self, encoder: Encoder, attend: Attend = plain_attention) -> None:
        super().__init__(encoder)
        self._encoder, self._attend, self._device = encoder, attend, encoder.tables[0].device

    @torch.inference_mode()
    def _rows(self, inputs: PackedInputs) -> Logits:
        ids, spans = inputs.ids, np.stack([inputs.starts, inputs.lengths])
        rows = self._forward(gpu.upload(ids, self._device), gpu.upload(spans, self._device))
        return rows.float().cpu().numpy()

    def _forward(self, ids: Tensor, spans: Tensor) -> Tensor:
        encoder = self._encoder
        x, *others = (functional.embedding(ids[n], table) for n, table in enumerate(encoder.tables))
        x = _norm(sum(reversed(others), x), encoder.embedding_norm)
        for layer in encoder.layers:
            mixed = self._attend(self._linear(x, layer.qkv), spans, encoder.heads, encoder.relative_bias)
            if encoder.first_token_only and layer is encoder.layers[-1]:  # no other row reaches the scores
                x, mixed = x.index_select(0, spans[0]), mixed.index_select(0, spans[0])
            x = _norm(self._linear(mixed, layer.output) + x, layer.attention_norm)
            x = _norm(self._linear(self._linear(x, layer.up), layer.down) + x, layer.mlp_norm)
        for dense in encoder.classifier:
            x = self._linear(x, dense)
        return x

    def _linear(self, x: Tensor, dense: Dense) -> Tensor:
        return _ACTIVATIONS[dense.activation](functional.linear(x, dense.weight, dense.bias))


class PeakRecorder(TorchEncoder):
    """Notes the largest value in each column of each linear layer's input, during its last pass."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder)
        self.peaks: dict[Dense, Tensor] = {}

    def _linear(self, x: Tensor, dense: Dense) -> Tensor:
        self.peaks[dense] = x.abs().amax(0)
        return super()._linear(x, dense)


def _norm(x: Tensor, norm: LayerNorm) -> Tensor:
    return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)
