"""An attention sublayer: one product for Q, K and V, norms and rope, paged attention, and its output."""

from dataclasses import replace

import torch
from torch import Tensor

from tokenwire_server.models import rope
from tokenwire_server.models import spec as parts
from tokenwire_server.runners.torch.decoder.loader import Loader
from tokenwire_server.runners.torch.decoder.step import Step
from tokenwire_server.runners.torch.operations import Rotation, Scoring


class Attention:
    def __init__(self, spec: parts.Attention, load: Loader) -> None:
        self._spec, kv = spec, spec.kv
        self._stores = kv not in load.stored  # otherwise this layer reads an earlier layer's cache
        self._number = load.stored.setdefault(kv, next(load.cache_numbers))
        new = (kv.key, kv.value or kv.key) if self._stores else ()
        self._inputs = load.projection(spec.query, *new, *filter(None, [spec.gate]))
        self._output = load.projection(spec.output)
        self.device = device = self._inputs.device
        norms = [spec.query_norm, *((kv.key_norm, kv.value_norm) if self._stores else (None, None))]
        # OLMo 3 norms all heads together, which the rotation cannot do head by head.
        by_head = [norm if norm and norm.size * norm.ranks == spec.head_size else None for norm in norms]
        self._whole_norms = [
            load.norm(None if own else n, device) for n, own in zip(norms, by_head, strict=True)
        ]
        query_norm, key_norm, value_norm = (load.norm(norm, device) for norm in by_head)
        self._rotation = Rotation(query_norm, key_norm, value_norm, bool(spec.rope and spec.rope.interleaved))
        self._frequencies = load.frequencies(spec.rope, device) if spec.rope else None
        sinks = load.weights.floats(spec.sinks.path) if spec.sinks else None
        self._scoring = Scoring(spec.scale, spec.window, spec.softcap, sinks, load.batch_invariant)

    def __call__(self, x: Tensor, hidden: Tensor, step: Step) -> Tensor:
        spec, context, outputs = self._spec, step.context, self._inputs(x, step.context)
        gate = outputs.pop() if spec.gate else None
        query, *new = (
            context.norm(norm, part).view(len(x), -1, spec.head_size)
            for norm, part in zip(self._whole_norms, outputs, strict=False)
        )
        rotation = replace(self._rotation, angles=self._angles(step), query_scales=self._query_scales(step))
        cache = (
            step.cache.layer(self._number, new[0], new[1], spec.window)
            if new
            else step.cache.layers[self._number]
        )
        query = context.rotate_and_store(
            query, (new[0], new[1]) if new else None, cache, spec.window, rotation
        )
        mixed = context.attend(query.to(cache[0].device), cache, self._scoring).to(self.device)
        if gate is not None:
            gate = gate.view(len(x), spec.heads, -1).expand_as(mixed)
            mixed = context.activate(parts.Activation.SIGMOID, gate, mixed)
        return self._output(mixed.flatten(1), context)[0]

    def _angles(self, step: Step) -> tuple[Tensor, Tensor] | None:
        if not self._spec.rope or (frequencies := self._frequencies) is None:
            return None
        if id(frequencies) not in step.angles:
            positions, images = step.positions.to(self.device), step.context.batch.images
            if images and len(images.pair_axes):
                pairs = frequencies.shape[1]
                positions = positions[(images.pair_axes.tolist() + [0] * pairs)[:pairs]].T
            step.angles[id(frequencies)] = rope.cos_sin(self._spec.rope, positions, frequencies)
        return step.angles[id(frequencies)]

    def _query_scales(self, step: Step) -> Tensor | None:
        growth, period, _ = key = self._spec.query_growth, self._spec.query_growth_period, self.device
        if growth and key not in step.query_scales:
            step.query_scales[key] = torch.log1p(step.positions.to(self.device) // period) * growth + 1
        return step.query_scales.get(key)
