"""Batches a stock model's recurrent mixers, which know nothing of several sequences in one row.

Each gets a forward pass that follows its ModelSpec. It calls the mixer's own linear layers, so quantization
and adapters work as they do elsewhere.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.families import describe
from tokenwire_server.models.spec import GatedDelta, Linear, Mamba2, ShortConvolution
from tokenwire_server.models.tensors import bias_at, weight_at
from tokenwire_server.runners.torch.attention import Pass
from tokenwire_server.runners.torch.recurrence import convolve, scan
from tokenwire_server.runners.torch.states import StateStep

RecurrentMixer = ShortConvolution | GatedDelta | Mamba2
_L2_EPSILON = 1e-6


class Recurrences(Protocol):
    """Advances each of a step's sequences from one of its `slots` into the other. See recurrence.py."""

    def convolve(self, weights: Tensor, bias: Tensor, slots: Tensor, x: Tensor) -> Tensor: ...

    def scan(self, delta_rule: bool, slots: Tensor, *inputs: Tensor) -> Tensor: ...


class PlainRecurrences:
    def __init__(self, states: StateStep) -> None:
        self._run = states.run

    def convolve(self, weights: Tensor, bias: Tensor, slots: Tensor, x: Tensor) -> Tensor:
        return self._run(partial(convolve, weights, bias), slots, x)

    def scan(self, delta_rule: bool, slots: Tensor, *inputs: Tensor) -> Tensor:
        return self._run(partial(scan, delta_rule), slots, *inputs)


def _plain(step: Pass) -> Recurrences:
    return PlainRecurrences(step.states)


def recurrent_mixers(model: Any) -> list[RecurrentMixer]:
    """The model's mixers with state. Raises UnsupportedError if it has unusual layers and no spec."""
    layer_types = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    if not (kinds := set(layer_types) - {"full_attention", "sliding_attention"}):
        return []
    try:
        spec = describe(model)
    except UnsupportedError as error:
        raise UnsupportedError(f"it has {', '.join(sorted(kinds))} layers, and {error}") from error
    return [*spec.all(ShortConvolution), *spec.all(GatedDelta), *spec.all(Mamba2)]


def batch_mixers(model: Any) -> None:
    for spec in recurrent_mixers(model):
        forward = _Gated(model, spec) if isinstance(spec, ShortConvolution) else _Recurrence(model, spec)
        model.get_submodule(spec.output.path.rpartition(".")[0]).forward = forward


def batched_mixers(model: Any) -> "list[BatchedMixer]":
    return [module.forward for module in model.modules() if isinstance(module.forward, BatchedMixer)]


class BatchedMixer:
    """A convolution between linear layers. Between those, tensors are [rows, width] in float32."""

    def __init__(self, model: Any, spec: RecurrentMixer, *inputs: Linear) -> None:
        self._inputs = inputs
        self._projections = {linear.path: model.get_submodule(linear.path) for linear in inputs}
        self._output = model.get_submodule(spec.output.path)
        weights = weight_at(model, spec.convolution.path).detach()[:, 0].T.float().contiguous()
        bias = bias_at(model, spec.convolution.path)
        bias = torch.zeros_like(weights[0]) if bias is None else bias.detach().float()
        self._convolution, self.device = (weights, bias), weights.device
        self.history_shape = (spec.convolution.taps - 1, spec.convolution.channels)
        self.state_shape: tuple[int, ...] = ()
        self.delta_rule = isinstance(spec, GatedDelta)
        self.recurrences: Callable[[Pass], Recurrences] = _plain

    def __call__(self, hidden_states: Tensor, *, tokenwire: Pass, **_: Any) -> Any:
        outputs = {path: layer(hidden_states)[0].float() for path, layer in self._projections.items()}
        mixed = self._mix(tokenwire, *(outputs[linear.path][:, linear.rows()] for linear in self._inputs))
        return self._output(mixed[None].to(hidden_states.dtype))

    def _mix(self, step: Pass, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def _convolve(self, step: Pass, x: Tensor) -> Tensor:
        slots = step.next_slots(self.history_shape, x.device)
        return self.recurrences(step).convolve(*self._convolution, slots, x)


class _Gated(BatchedMixer):
    """A ShortConvolution."""

    def __init__(self, model: Any, spec: ShortConvolution) -> None:
        super().__init__(model, spec, spec.input, spec.input_gate, spec.output_gate)

    def _mix(self, step: Pass, *inputs: Tensor) -> Tensor:
        x, input_gate, output_gate = inputs
        return output_gate * self._convolve(step, input_gate * x)


class _Recurrence(BatchedMixer):
    """A GatedDelta or a Mamba2."""

    def __init__(self, model: Any, spec: GatedDelta | Mamba2) -> None:
        def floats(path: str | None) -> Any:
            return path and weight_at(model, path).detach().float()

        beta = [spec.beta] if isinstance(spec, GatedDelta) else []
        super().__init__(model, spec, spec.mixed, spec.gate, spec.step, *beta)
        self._spec, self.state_shape = spec, (spec.heads, spec.key_size, spec.value_size)
        self._log_decay, self._step_bias = -floats(spec.log_rate.path).exp(), floats(spec.step_bias.path)
        self._norm_weight: Tensor = floats(spec.norm.path).view(spec.norm.groups, spec.norm.size)
        self._skip = floats(spec.skip.path if isinstance(spec, Mamba2) else None)

    def _mix(self, step: Pass, *inputs: Tensor) -> Tensor:
        mixed, gate, steps, *beta = inputs
        spec, delta_rule = self._spec, self.delta_rule
        mixed, steps = silu(self._convolve(step, mixed)), softplus(steps + self._step_bias)
        key_width, value_width = spec.key_heads * spec.key_size, spec.heads * spec.value_size
        if delta_rule:
            queries, keys, values = mixed.split_with_sizes([key_width, key_width, value_width], dim=1)
        else:
            values, keys, queries = mixed.split_with_sizes([value_width, key_width, key_width], dim=1)
        queries, keys = (self._by_head(rows, unit=delta_rule) for rows in (queries, keys))
        values = values.reshape(-1, spec.heads, spec.value_size)
        rates = beta[0].sigmoid() if delta_rule else steps
        slots = step.next_slots(self.state_shape, mixed.device)
        scalars = ((steps * self._log_decay)[..., None], rates[..., None])
        output = self.recurrences(step).scan(delta_rule, slots, values, queries, keys, *scalars)
        if delta_rule:
            return self._norm(output * spec.key_size**-0.5) * silu(gate)
        return self._norm((output + values * self._skip[:, None]).flatten(1) * silu(gate))

    def _by_head(self, rows: Tensor, unit: bool) -> Tensor:
        spec = self._spec
        heads = rows.reshape(-1, spec.key_heads, spec.key_size)
        if unit:
            heads = heads * (heads.square().sum(-1, keepdim=True) + _L2_EPSILON).rsqrt()
        return heads.repeat_interleave(spec.heads // spec.key_heads, dim=1)

    def _norm(self, rows: Tensor) -> Tensor:
        norm = self._spec.norm
        normed = rms_norm(rows.reshape(len(rows), -1, norm.size), [norm.size], eps=norm.epsilon)
        return (normed * self._norm_weight).flatten(1)
