"""Interprets an EncoderDecoderSpec in torch. Norms and the residual stream are in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import gelu, silu

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models import gpu
from tokenwire_server.models.encoder_decoder import EncoderDecoderSpec, Layer, Stack
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates
from tokenwire_server.models.weights import Weights
from tokenwire_server.runners.torch.adapters import lora_segments
from tokenwire_server.runners.torch.cache import PagedCache
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.encoder_decoder.attention import (
    DistanceBias,
    EncoderAttention,
    Heads,
    PagedAttention,
)
from tokenwire_server.runners.torch.encoder_decoder.linear import AdaptedRows, JoinedLinear
from tokenwire_server.runners.torch.encoder_decoder.step import Rows, Step

_Function = Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, _Function] = {
    "relu": torch.relu,
    "gelu": gelu,
    "gelu_new": partial(gelu, approximate="tanh"),
    "silu": silu,
    "swish": silu,
}


def _unchanged(x: Tensor) -> Tensor:
    return x


def _rms_norm(weight: Tensor, epsilon: float) -> _Function:
    if not weight.is_cpu:
        return lambda x: torch.rms_norm(x, weight.shape, weight, epsilon)
    # On a CPU torch's own is not fused, and takes twice as long as these four calls.
    gain, floor = weight * len(weight) ** 0.5, torch.tensor((epsilon * len(weight)) ** 0.5)
    return lambda x: x.div(vector_norm(x, 2, 1, True).hypot_(floor)).mul_(gain)


@dataclass(frozen=True, slots=True)
class _Sublayer:
    before: _Function
    inputs: JoinedLinear
    output: JoinedLinear
    after: _Function

    def __call__(self, hidden: Tensor, operation: _Function, adapted: AdaptedRows) -> Tensor:
        branch = self.output(operation(self.inputs(self.before(hidden), adapted)), adapted)
        return self.after(hidden.add_(branch))


class _Loader:
    def __init__(self, spec: EncoderDecoderSpec, weights: Weights) -> None:
        # An entry can be read once, and the stacks and the head may share their embeddings.
        tables = {weights.entry(stack.embeddings) for stack in (spec.encoder, spec.decoder)}
        kept = {entry: replace(entry, read=cache(entry.read)) for entry in tables}
        self.weights = replace(weights, entries={k: kept.get(e, e) for k, e in weights.entries.items()})
        self.spec, self.layers = spec, dict[str, BaseLayer]()

    def linear(self, paths: Sequence[str]) -> JoinedLinear:
        linear = JoinedLinear(paths, self.weights)
        self.layers |= linear.base_layers
        return linear

    def norm(self, path: str | None) -> _Function:
        if not path:
            return _unchanged
        weight, epsilon = self.weights.floats(path).float(), self.spec.epsilon
        shape = weight.shape
        if self.spec.rms_norm:
            return _rms_norm(weight, epsilon)
        bias = self.weights.floats(f"{path}.bias").float()
        return lambda x: torch.layer_norm(x, shape, weight, bias, epsilon)

    def sublayer(self, norm: str, inputs: Sequence[str], output: str) -> _Sublayer:
        before, after = (self.norm(norm), _unchanged) if self.spec.pre_norm else (_unchanged, self.norm(norm))
        return _Sublayer(before, self.linear(inputs), self.linear([output]), after)


class _Layer:
    def __init__(self, layer: Layer, loader: _Loader) -> None:
        self.attention, self.mlp = (
            loader.sublayer(part.norm, part.inputs, part.output) for part in (layer.attention, layer.mlp)
        )
        if cross := layer.cross_attention:  # its keys and values are made once, from the encoder's output
            self.cross_attention = loader.sublayer(cross.norm, cross.inputs[:1], cross.output)
            self.cross_keys = loader.linear(cross.inputs[1:])


class _Stack:
    def __init__(self, stack: Stack, loader: _Loader, is_causal: bool) -> None:
        weights, self._spec = loader.weights, stack
        self._embeddings = weights.floats(stack.embeddings)
        self._positions = (
            weights.floats(stack.positions)[stack.position_offset :] if stack.positions else None
        )
        self._embedding_norm, self.final_norm = map(loader.norm, (stack.embedding_norm, stack.final_norm))
        size = weights.entry(stack.layers[0].attention.inputs[0]).shape[0] // stack.heads
        self.heads = Heads(
            stack.heads, size, loader.spec.attention_scale, weights.dtype, self._embeddings.device
        )
        self.bias = None
        if bias := stack.relative_bias:
            self.bias = DistanceBias(weights.floats(bias.path), bias.max_distance, is_causal)
        self.layers = [_Layer(layer, loader) for layer in stack.layers]

    def embed(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The rows' hidden states, and their slots on the device."""
        columns = np.array([rows.token_ids, rows.positions, rows.slots])
        token_ids, positions, slots = gpu.upload(columns, self.heads.device)
        hidden = self._embeddings.index_select(0, token_ids).float()
        if self._spec.embedding_scale != 1:
            hidden *= self._spec.embedding_scale
        if self._positions is not None:
            hidden += self._positions.index_select(0, positions)
        return self._embedding_norm(hidden), slots


class EncoderDecoder:
    """A TorchModel. A span that starts a sequence runs the encoder, and every span runs the decoder."""

    def __init__(self, spec: EncoderDecoderSpec, weights: Weights) -> None:
        if spec.activation not in _ACTIVATIONS:
            raise UnsupportedError(f"it has no {spec.activation} activation")
        self._activation, self._is_gated = (
            _ACTIVATIONS[spec.activation],
            len(spec.decoder.layers[0].mlp.inputs) > 1,
        )
        loader = _Loader(spec, weights)
        self._encoder, self._decoder = _Stack(spec.encoder, loader, False), _Stack(spec.decoder, loader, True)
        self._head, self._head_input_scale = loader.linear([spec.head]), spec.head_input_scale
        self._logit_bias = weights.floats(spec.logit_bias) if spec.logit_bias else None
        self._layers, self.device, self.devices = loader.layers, self._decoder.heads.device, weights.devices

    def layers(self) -> dict[str, BaseLayer]:
        return self._layers

    def place(self, updates: Updates) -> Updates:
        return {path: update.to(self.device) for path, update in updates.items()}

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        context: ForwardContext,
        cache: PagedCache,
        kept_rows: Tensor,
    ) -> Tensor:
        """It reads only the context's batch, since it puts the rows in an order of its own."""
        step = Step(context.batch)
        if step.encoder.lengths:
            self._encode(step.encoder, cache)
        hidden = self._decode(step, cache)
        if step.logit_rows != [*range(len(hidden))]:
            hidden = hidden.index_select(0, gpu.upload(np.array(step.logit_rows or [0]), self.device))
        hidden = self._decoder.final_norm(hidden)
        if self._head_input_scale != 1:
            hidden *= self._head_input_scale
        logits = self._head(
            hidden, lora_segments(context.batch, is_head=True) if step.decoder.adapted else ()
        )
        return logits if self._logit_bias is None else logits.add_(self._logit_bias)

    def _activate(self, x: Tensor) -> Tensor:
        if not self._is_gated:
            return self._activation(x)
        gate, up = x.chunk(2, 1)
        return self._activation(gate).mul_(up)

    def _encode(self, rows: Rows, cache: PagedCache) -> None:
        """Run the encoder, and store what each decoder layer's cross-attention reads."""
        stack = self._encoder
        attend, (hidden, slots) = EncoderAttention(rows.lengths, stack.heads, stack.bias), stack.embed(rows)
        for layer in stack.layers:
            hidden = layer.mlp(layer.attention(hidden, attend, rows.adapted), self._activate, rows.adapted)
        hidden = stack.final_norm(hidden)
        for number, layer in enumerate(self._decoder.layers):
            keys = layer.cross_keys(hidden, rows.adapted)
            cache.joined_layer(number, keys).index_copy_(0, slots, keys)

    def _decode(self, step: Step, cache: PagedCache) -> Tensor:
        stack, adapted = self._decoder, step.decoder.adapted
        own = PagedAttention(step.own_keys, stack.heads, stack.bias)
        cross, (hidden, slots) = PagedAttention(step.cross_keys, stack.heads), stack.embed(step.decoder)

        def attend(number: int, joined: Tensor) -> Tensor:
            keys = joined[:, stack.heads.width :]
            return own(joined, cache.joined_layer(number, keys).index_copy_(0, slots, keys))

        for number, layer in enumerate(stack.layers):
            hidden = layer.attention(hidden, partial(attend, number), adapted)
            hidden = layer.cross_attention(hidden, partial(cross, cache=cache.layers[number][0]), adapted)
            hidden = layer.mlp(hidden, self._activate, adapted)
        return hidden
