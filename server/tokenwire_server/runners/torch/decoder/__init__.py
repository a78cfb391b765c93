"""The torch decoder, which interprets a ModelSpec as runners/cpu/csrc/decoder.h does.

A step's tokens are the rows of one tensor. The forward context decides whether kernels compute them.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from tokenwire_server.models import gpu
from tokenwire_server.models import spec as parts
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates, base_layers
from tokenwire_server.models.weights import Weights
from tokenwire_server.runners.torch.cache import PagedCache
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.decoder import attention, feed_forward, mixers
from tokenwire_server.runners.torch.decoder.hidden_states import HiddenStates
from tokenwire_server.runners.torch.decoder.linear import Projection
from tokenwire_server.runners.torch.decoder.loader import Loader
from tokenwire_server.runners.torch.decoder.step import Operation, Step
from tokenwire_server.runners.torch.operations import Residual, RmsNorm


@dataclass(frozen=True)
class _Sublayer:
    operation: Operation
    residual: Residual
    finished_layers: int  # how many layers are complete after this sublayer; 0 unless it ends a layer


class Decoder:
    """A spec's forward pass. Each layer runs on the device that its weights are on."""

    def __init__(
        self,
        spec: parts.ModelSpec,
        weights: Weights,
        use_kernels: bool = False,
        shared: "Decoder | None" = None,
        loader: Loader | None = None,
    ) -> None:
        """With `use_kernels`, weights are joined and repacked for the Triton kernels, each after a test.

        The embedding and the LM head may be those of `shared`.
        """
        self._spec, self._loader = spec, (load := loader or Loader(spec, weights, use_kernels))
        self.devices = weights.devices
        self._embedding: _Embedding = shared._embedding if shared else _Embedding(spec.embedding, load)
        self.device = self._embedding.table.device
        self._head: Projection | None = shared._head if shared else None
        if spec.head and not shared:
            self._head = load.projection(spec.head, is_head=True)
        self.hidden_states: HiddenStates | None = None  # kept only for a multi-token head
        if joined := spec.hidden_input:
            halves = (joined.token_norm, joined.token), (joined.hidden_norm, joined.hidden)
            self._halves = [(load.norm(norm, self.device), load.projection(part)) for norm, part in halves]
        if inputs := spec.layer_inputs:
            self._layer_inputs = _Embedding(inputs.embedding, load), load.projection(inputs.projection)
            self._layer_input_norm = load.norm(inputs.norm, self.device)
        norms = iter(
            [*(each.input_norm for layer in spec.layers for each in layer.sublayers), spec.final_norm]
        )
        self._first_norm = load.norm(next(norms), self.device)
        self._sublayers = []
        for count, layer in enumerate(spec.layers, 1):
            for sublayer in layer.sublayers:
                operation, is_last = _operation(sublayer.operation, load), sublayer is layer.sublayers[-1]
                scale = weights.floats(layer.scale.path).item() if is_last and layer.scale else 1
                before, after = (load.norm(n, operation.device) for n in (sublayer.output_norm, next(norms)))
                residual = Residual(before, sublayer.scale, scale, after)
                self._sublayers.append(_Sublayer(operation, residual, count if is_last else 0))
        self._layers = base_layers(spec, weights, load.dense_at)
        load.finish()

    def layers(self) -> dict[str, BaseLayer]:
        return self._layers

    def place(self, updates: Updates) -> Updates:
        return {path: update.to(self._loader.devices[path]) for path, update in updates.items()}

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        context: ForwardContext,
        cache: PagedCache,
        kept_rows: Tensor,
    ) -> Tensor:
        spec, images = self._spec, context.batch.images
        for placeholder, token_id in spec.token_aliases.items():
            token_ids = token_ids.masked_fill(token_ids == placeholder, token_id)
        hidden = self._embedding(token_ids, context)
        if spec.hidden_input:
            hidden = self._join(hidden, context)
        if images:
            hidden.index_copy_(0, *image_features(context, 0, hidden))
        step = Step(context, cache, positions, self._inputs_of_layers(token_ids, hidden, context))
        normed = context.norm(self._first_norm, hidden)
        for sublayer in self._sublayers:
            operation, depth = sublayer.operation, sublayer.finished_layers
            hidden = hidden.to(operation.device)
            branch = operation(normed.to(operation.device), hidden, step)
            hidden, normed = context.add_and_norm(sublayer.residual, hidden, branch)
            if images and 0 < depth < images.features.shape[1]:  # Qwen3-VL's DeepStack
                hidden = hidden.index_add(0, *image_features(context, depth, hidden))
                normed = context.norm(sublayer.residual.next_norm, hidden)
        kept = normed.index_select(0, kept_rows.to(normed.device))
        if self.hidden_states and spec.hidden_input:
            self.hidden_states.pass_on(kept, context.batch)
        elif self.hidden_states:
            self.hidden_states.store(normed, context)
        if not self._head:
            return kept
        (logits,) = self._head(kept, context)
        if spec.logit_scale != 1:
            logits = logits * spec.logit_scale
        return (
            (logits / spec.logit_softcap).tanh_().mul_(spec.logit_softcap) if spec.logit_softcap else logits
        )

    def _join(self, embedded: Tensor, context: ForwardContext) -> Tensor:
        """The spec's HiddenInput. A pass that only sizes the cache has no hidden states yet."""
        before = self.hidden_states.read(context.batch) if self.hidden_states else embedded
        token, hidden = (
            projection(context.norm(norm, rows), context)[0]
            for (norm, projection), rows in zip(self._halves, (embedded, before), strict=True)
        )
        return token + hidden

    def _inputs_of_layers(self, token_ids: Tensor, hidden: Tensor, context: ForwardContext) -> Tensor | None:
        """[rows, layers, width]"""
        if not (spec := self._spec.layer_inputs):
            return None
        embedding, projection = self._layer_inputs
        projected = projection(hidden, context)[0].to(self.device) * spec.projection_scale
        normed = context.norm(self._layer_input_norm, projected.view(-1, spec.norm.size))
        embedded = embedding(token_ids, context).to(self.device).view(len(hidden), -1, spec.norm.size)
        return (normed.view_as(embedded) + embedded) * spec.scale


class _Embedding:
    def __init__(self, spec: parts.Embedding, load: Loader) -> None:
        self.table, self._scale = load.table(spec.path), spec.scale
        self._look_up = partial(load.look_up, spec.path)
        self._norm: RmsNorm | None = load.norm(spec.norm, self.table.device)

    def __call__(self, token_ids: Tensor, context: ForwardContext) -> Tensor:
        rows = self._look_up(self.table, token_ids.to(self.table.device))
        return context.norm(self._norm, rows if self._scale == 1 else rows * self._scale)


def _operation(spec: parts.Mixer | parts.FeedForward, load: Loader) -> Operation:
    match spec:
        case parts.Attention():
            return attention.Attention(spec, load)
        case parts.ShortConvolution():
            return mixers.ShortConvolution(spec, load)
        case parts.GatedDelta() | parts.Mamba2():
            return mixers.Recurrence(spec, load)
        case parts.Mlp():
            return feed_forward.Mlp(spec, load)
        case parts.Experts():
            return feed_forward.Experts(spec, load)


def image_features(context: ForwardContext, depth: int, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of the step that are image tokens, and their features of one depth, beside `hidden`."""
    images = context.batch.images
    assert images
    features = gpu.upload(np.ascontiguousarray(images.features[:, depth]), hidden.device)
    return gpu.upload(images.rows.astype(np.int64), hidden.device), features.to(hidden.dtype)
