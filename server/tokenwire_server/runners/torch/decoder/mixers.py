"""The sublayers that keep a state in place of keys and values. Between their products all is float32."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from tokenwire_server.models import spec as parts
from tokenwire_server.runners.torch.decoder.loader import Loader
from tokenwire_server.runners.torch.decoder.step import Step

_L2_EPSILON = 1e-6


class _Convolution:
    def __init__(self, spec: parts.Convolution, load: Loader) -> None:
        self._weights = load.weights.floats(spec.path)[:, 0].T.float().contiguous()
        bias = load.weights.bias(spec.path)
        self._bias = torch.zeros_like(self._weights[0]) if bias is None else bias.float()
        self._number, self._history_shape = next(load.cache_numbers), (spec.taps - 1, spec.channels)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        slots = step.cache.slots(self._number, self._history_shape, x.device)
        return step.context.convolve(self._weights, self._bias, slots, x)


class ShortConvolution:
    def __init__(self, spec: parts.ShortConvolution, load: Loader) -> None:
        self._inputs = load.projection(spec.input, spec.input_gate, spec.output_gate)
        self._convolution, self._output = _Convolution(spec.convolution, load), load.projection(spec.output)
        self.device = self._inputs.device

    def __call__(self, x: Tensor, hidden: Tensor, step: Step) -> Tensor:
        inputs, input_gate, output_gate = self._inputs(x, step.context)
        mixed = output_gate * self._convolution(input_gate * inputs.float(), step)
        return self._output(mixed.to(x.dtype), step.context)[0]


class Recurrence:
    def __init__(self, spec: parts.GatedDelta | parts.Mamba2, load: Loader) -> None:
        self._spec, floats = spec, load.weights.floats
        beta = [spec.beta] if isinstance(spec, parts.GatedDelta) else []
        self._inputs = load.projection(spec.mixed, spec.gate, spec.step, *beta)
        self._convolution, self._output = _Convolution(spec.convolution, load), load.projection(spec.output)
        self.device, self._number = self._inputs.device, next(load.cache_numbers)
        self._log_decay = -floats(spec.log_rate.path).float().exp()
        self._step_bias = floats(spec.step_bias.path).float()
        self._skip = floats(spec.skip.path).float()[:, None] if isinstance(spec, parts.Mamba2) else None
        norm = load.norm(spec.norm, self.device)
        assert norm
        self._over_ranks = norm if norm.over_ranks else None
        self._norm_weight = norm.weight.view(spec.norm.groups, spec.norm.size)

    def __call__(self, x: Tensor, hidden: Tensor, step: Step) -> Tensor:
        mixed, gate, steps, *beta = (part.flatten(1).float() for part in self._inputs(x, step.context))
        spec, delta_rule = self._spec, bool(beta)
        mixed, steps = silu(self._convolution(mixed, step)), softplus(steps + self._step_bias)
        key_width, value_width = spec.key_heads * spec.key_size, spec.heads * spec.value_size
        if delta_rule:
            queries, keys, values = mixed.split_with_sizes([key_width, key_width, value_width], dim=1)
        else:
            values, keys, queries = mixed.split_with_sizes([value_width, key_width, key_width], dim=1)
        queries, keys = (self._by_head(rows, unit=delta_rule) for rows in (queries, keys))
        values = values.reshape(-1, spec.heads, spec.value_size)
        rates = beta[0].sigmoid() if delta_rule else steps
        slots = step.cache.slots(self._number, (spec.heads, spec.key_size, spec.value_size), x.device)
        scalars = ((steps * self._log_decay)[..., None], rates[..., None])
        output = step.context.scan(delta_rule, slots, values, queries, keys, *scalars)
        if self._skip is None:
            output = self._norm(output * spec.key_size**-0.5) * silu(gate)
        else:
            output = self._norm((output + values * self._skip).flatten(1) * silu(gate))
        return self._output(output.to(x.dtype), step.context)[0]

    def _by_head(self, rows: Tensor, unit: bool) -> Tensor:
        spec = self._spec
        heads = rows.reshape(-1, spec.key_heads, spec.key_size)
        if unit:
            heads = heads * (heads.square().sum(-1, keepdim=True) + _L2_EPSILON).rsqrt()
        return heads.repeat_interleave(spec.heads // spec.key_heads, dim=1)

    def _norm(self, rows: Tensor) -> Tensor:
        if self._over_ranks:
            return self._over_ranks(rows)
        norm = self._spec.norm
        normed = rms_norm(rows.reshape(len(rows), -1, norm.size), [norm.size], eps=norm.epsilon)
        return (normed * self._norm_weight).flatten(1)
