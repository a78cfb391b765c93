"""Forward passes for a stock model's attention and MLP modules, in few launches, by their ModelSpec."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.models.spec import Activation, Attention, Linear, Mlp, Norm
from tokenwire_server.models.tensors import weight_at
from tokenwire_server.runners.torch.attention import CausalMask, Pass, Scoring, is_batch_invariant
from tokenwire_server.runners.torch.kernels import activation, self_test
from tokenwire_server.runners.torch.kernels.residual import RmsNorm
from tokenwire_server.runners.torch.kernels.rope import Rotation
from tokenwire_server.runners.torch.kernels.step import KernelStep
from tokenwire_server.runners.torch.patches.projections import Projections


def read_norm(model: Any, norm: Norm | None) -> RmsNorm | None:
    if not norm:
        return None
    weight = weight_at(model, norm.path).float() if norm.path else torch.ones(norm.size, device=model.device)
    return RmsNorm((weight + norm.offset) * norm.scale, norm.epsilon)


class FusedAttention:
    """The QKV product, one kernel for norms, rope and the cache write, attention, and the output product."""

    @staticmethod
    def covers(spec: Attention) -> bool:
        norms = filter(None, (spec.query_norm, spec.kv.key_norm))
        by_head = all((norm.size, norm.groups) == (spec.head_size, 1) for norm in norms)
        return by_head and bool(spec.kv.value) and not (spec.gate or spec.query_growth or spec.kv.value_norm)

    def __init__(self, model: Any, hooks: AdapterHooks, spec: Attention) -> None:
        assert spec.kv.value
        self._spec, self._output = spec, model.get_submodule(spec.output.path)
        self.projections = Projections(model, hooks, [spec.query, spec.kv.key, spec.kv.value])
        sinks = weight_at(model, spec.sinks.path) if spec.sinks else None
        self._scoring = Scoring(
            spec.scale, None, spec.softcap, sinks, is_batch_invariant(model.get_decoder())
        )
        pairs, interleaved = (len(spec.rope.frequencies), spec.rope.interleaved) if spec.rope else (0, False)
        norms = (read_norm(model, spec.query_norm), read_norm(model, spec.kv.key_norm))
        self._rotation = Rotation(*norms, pairs, interleaved)
        self.kind = (spec.heads, spec.kv.heads, spec.head_size, pairs, interleaved, *map(bool, norms))

    def __call__(
        self,
        hidden_states: Tensor,
        *,
        attention_mask: CausalMask,
        tokenwire: Pass,
        position_embeddings: Any = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        assert isinstance(tokenwire.step, KernelStep)
        x, rotation = hidden_states[0], self._rotation
        query, key, value = (part.unflatten(1, (-1, self._spec.head_size)) for part in self.projections(x))
        if rotation.pairs:  # a multimodal rope may have a set of angles for each axis, all alike on text
            cos, sin = (part.flatten(0, -2)[: len(x)] for part in position_embeddings)
            rotation = replace(rotation, angles=(cos, sin))
        cache = tokenwire.next_layer(key, value, attention_mask.window)
        scoring = replace(self._scoring, window=attention_mask.window)
        mixed = tokenwire.step.rotate_and_attend(query, key, value, cache, scoring, rotation)
        return self._output(mixed.flatten(1)[None]), None

    def self_test(self, dtype: torch.dtype, device: torch.device) -> None:
        spec = self._spec
        sizes = (spec.heads, spec.kv.heads, spec.head_size, spec.head_size)
        self_test.check_rotation(
            self_test.AttentionShape(*sizes, self._scoring, dtype, device), self._rotation
        )


class FusedMlp:
    """The product for gate and up, one kernel for the activation, and the product for down."""

    @staticmethod
    def covers(spec: Mlp) -> bool:
        return isinstance(spec.up, Linear) and spec.activation in activation.PLAIN and not spec.gate.experts

    def __init__(self, model: Any, hooks: AdapterHooks, spec: Mlp) -> None:
        assert isinstance(spec.up, Linear)
        assert isinstance(spec.activation, Activation)
        self._activation = spec.activation
        self._down = model.get_submodule(spec.down.path)
        self.projections = Projections(model, hooks, [spec.gate, spec.up])
        self.kind = (self._activation, spec.gate.outputs)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        inner = activation.gated(self._activation, *self.projections(hidden_states.flatten(0, -2)))
        output: Tensor = self._down(inner)
        return output.view(hidden_states.shape)

    def self_test(self, dtype: torch.dtype, device: torch.device) -> None:
        activation.self_test(*self.kind, dtype, device)
