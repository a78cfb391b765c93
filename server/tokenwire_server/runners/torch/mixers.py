"""Batches a stock model's recurrent mixers, which know nothing of several sequences in one row.

Each gets a forward pass that follows its ModelSpec. It calls the mixer's own linear layers, so quantization
and adapters work as they do elsewhere.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.families import describe
from tokenwire_server.models.spec import GatedDelta, Linear, Mamba2, ShortConvolution
from tokenwire_server.models.tensors import bias_at, weight_at
from tokenwire_server.runners.torch.attention import Pass
from tokenwire_server.runners.torch.recurrence import convolve, scan

RecurrentMixer = ShortConvolution | GatedDelta | Mamba2
_L2_EPSILON = 1e-6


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


class _Mixer:
    """A convolution between linear layers. Between those, tensors are [rows, width] in float32."""

    def __init__(self, model: Any, spec: RecurrentMixer, *inputs: Linear) -> None:
        self._inputs = inputs
        self._projections = {linear.path: model.get_submodule(linear.path) for linear in inputs}
        self._output = model.get_submodule(spec.output.path)
        weights = weight_at(model, spec.convolution.path).detach()[:, 0].T.float().contiguous()
        bias = bias_at(model, spec.convolution.path)
        bias = torch.zeros_like(weights[0]) if bias is None else bias.detach().float()
        self._convolution = partial(convolve, weights, bias)
        self._history_shape = (spec.convolution.taps - 1, spec.convolution.channels)

    def __call__(self, hidden_states: Tensor, *, tokenwire: Pass, **_: Any) -> Any:
        outputs = {path: layer(hidden_states)[0].float() for path, layer in self._projections.items()}
        mixed = self._mix(tokenwire, *(outputs[linear.path][:, linear.rows()] for linear in self._inputs))
        return self._output(mixed[None].to(hidden_states.dtype))

    def _mix(self, step: Pass, *inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def _convolve(self, step: Pass, x: Tensor) -> Tensor:
        return step.states.run(self._convolution, step.next_slots(self._history_shape, x.device), x)


class _Gated(_Mixer):
    """A ShortConvolution."""

    def __init__(self, model: Any, spec: ShortConvolution) -> None:
        super().__init__(model, spec, spec.input, spec.input_gate, spec.output_gate)

    def _mix(self, step: Pass, *inputs: Tensor) -> Tensor:
        x, input_gate, output_gate = inputs
        return output_gate * self._convolve(step, input_gate * x)


class _Recurrence(_Mixer):
    """A GatedDelta or a Mamba2."""

    def __init__(self, model: Any, spec: GatedDelta | Mamba2) -> None:
        def floats(path: str | None) -> Any:
            return path and weight_at(model, path).detach().float()

        beta = [spec.beta] if isinstance(spec, GatedDelta) else []
        super().__init__(model, spec, spec.mixed, spec.gate, spec.step, *beta)
        self._spec = spec
        self._log_decay, self._step_bias = -floats(spec.log_rate.path).exp(), floats(spec.step_bias.path)
        self._norm_weight: Tensor = floats(spec.norm.path).view(spec.norm.groups, spec.norm.size)
        self._skip = floats(spec.skip.path if isinstance(spec, Mamba2) else None)

    def _mix(self, step: Pass, *inputs: Tensor) -> Tensor:
        mixed, gate, steps, *beta = inputs
        spec, delta_rule = self._spec, isinstance(self._spec, GatedDelta)
        mixed, steps = silu(self._convolve(step, mixed)), softplus(steps + self._step_bias)
        key_width, value_width = spec.key_heads * spec.key_size, spec.heads * spec.value_size
        if delta_rule:
            queries, keys, values = mixed.split_with_sizes([key_width, key_width, value_width], dim=1)
        else:
            values, keys, queries = mixed.split_with_sizes([value_width, key_width, key_width], dim=1)
        queries, keys = (self._by_head(rows, unit=delta_rule) for rows in (queries, keys))
        values = values.reshape(-1, spec.heads, spec.value_size)
        rates = beta[0].sigmoid() if delta_rule else steps
        slots = step.next_slots((spec.heads, spec.key_size, spec.value_size), mixed.device)
        scalars = ((steps * self._log_decay)[..., None], rates[..., None])
        output = step.states.run(partial(scan, delta_rule), slots, values, queries, keys, *scalars)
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
