"""The feed-forward sublayers: an MLP, and a mixture of experts whose routing the host never reads."""

import torch
from torch import Tensor

from tokenwire_server.models import spec as parts
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.decoder.linear import outputs_of
from tokenwire_server.runners.torch.decoder.loader import Loader
from tokenwire_server.runners.torch.decoder.step import Step
from tokenwire_server.runners.torch.operations import Routing


class Mlp:
    def __init__(self, spec: parts.Mlp, load: Loader) -> None:
        self._spec = spec
        self._inputs = load.projection(*(p for p in (spec.gate, spec.up) if isinstance(p, parts.Linear)))
        self._down = load.projection(spec.down)
        self.device = self._inputs.device

    def __call__(self, x: Tensor, hidden: Tensor, step: Step) -> Tensor:
        gate, *up = self._inputs(x, step.context)
        if isinstance(self._spec.up, parts.LayerInput):
            assert step.layer_inputs is not None
            up = [step.layer_inputs[:, self._spec.up.index].to(self.device)]
        inner = step.context.activate(self._spec.activation, gate, up[0] if up else None)
        return self._down(inner, step.context)[0]


class _Router:
    def __init__(self, spec: parts.Router, load: Loader) -> None:
        # As in transformers, DeepSeek's router, which is the one with a sigmoid, computes in float32.
        self._spec, self._logits = spec, load.projection(spec.logits, widen=spec.sigmoid)
        self._bias, self._expert_scales = (
            load.weights.floats(vector.path).float() if vector else None
            for vector in (spec.bias, spec.expert_scales)
        )

    def __call__(self, x: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """The chosen experts and their weights, both [top k, rows]."""
        spec = self._spec
        (logits,) = self._logits(x.float() if spec.sigmoid else x, context)
        scores = logits.sigmoid() if spec.sigmoid else logits.softmax(dim=1, dtype=torch.float32)
        ranks = scores if self._bias is None else scores + self._bias
        if spec.top_groups < spec.groups:
            groups = ranks.view(len(x), spec.groups, -1)
            best = groups.topk(2).values.sum(dim=2).topk(spec.top_groups).indices
            dropped = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, best, False)
            ranks = groups.masked_fill(dropped[..., None], -torch.inf).flatten(1)
        experts = ranks.topk(spec.top_k).indices
        weights = scores.gather(1, experts)
        if spec.normalize:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        if self._expert_scales is not None:
            weights = weights * self._expert_scales[experts]
        return experts.T.contiguous(), (weights if spec.scale == 1 else weights * spec.scale).T


class _Stack:
    """A linear layer of each expert."""

    def __init__(self, spec: parts.Linear, load: Loader) -> None:
        self._path, self._bias = spec.path, load.weights.bias(spec.path)
        self._product = load.stack(spec)
        self.device = load.devices[spec.path]

    def __call__(self, x: Tensor, experts: Tensor, routing: Routing, context: ForwardContext) -> Tensor:
        """Takes and gives [top k x rows, width]."""
        y = self._product(x, routing, context)
        if self._bias is not None:
            y += self._bias[routing.experts]
        if self._path in context.adapted_paths:
            context.adapt(
                {self._path: y.unflatten(0, experts.shape)}, x.unflatten(0, experts.shape), experts=experts
            )
        return y


class Experts:
    def __init__(self, spec: parts.Experts, load: Loader) -> None:
        self._spec, self._router = spec, _Router(spec.router, load)
        self._gate_up, self._down = _Stack(spec.routed.gate, load), _Stack(spec.routed.down, load)
        self.device, self._combine = self._down.device, load.combine(spec.routed.down.path)
        self._shared = Mlp(spec.shared, load) if spec.shared else None
        self._shared_gate = load.projection(spec.shared_gate) if spec.shared_gate else None
        self._router_norm, self._input_norm, self._routed_norm, self._shared_norm = (
            load.norm(norm, self.device)
            for norm in (spec.router.norm, spec.input_norm, spec.routed_norm, spec.shared_norm)
        )

    def __call__(self, x: Tensor, hidden: Tensor, step: Step) -> Tensor:
        context, mlp = step.context, self._spec.routed
        routed_by, rows = (context.norm(n, hidden) if n else x for n in (self._router_norm, self._input_norm))
        experts, weights = self._router(routed_by, context)
        routing = Routing.of(experts.flatten(), mlp.gate.experts)
        inner = self._gate_up(rows.repeat(len(experts), 1), experts, routing, context)
        up = outputs_of(mlp.up, inner) if isinstance(mlp.up, parts.Linear) else None
        inner = context.activate(mlp.activation, outputs_of(mlp.gate, inner), up)
        each = self._down(inner, experts, routing, context).unflatten(0, experts.shape)
        routed: Tensor = (each * weights[..., None]).sum(dim=0).to(x.dtype)
        if self._combine:
            routed = self._combine(routed)
        if not self._shared:
            return routed
        shared = context.norm(self._shared_norm, self._shared(x, hidden, step))
        if self._shared_gate:
            gate = self._shared_gate(x, context)[0].expand_as(shared)
            shared = context.activate(parts.Activation.SIGMOID, gate, shared)
        return shared + context.norm(self._routed_norm, routed)
