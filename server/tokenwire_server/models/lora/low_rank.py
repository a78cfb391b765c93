"""The one form in which LoRA, rsLoRA and DoRA are applied. A base that adapters share is never changed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from tokenwire_server.models.spec import ModelSpec
from tokenwire_server.models.weights import Weights, dense, moved


def by_expert(compute: Callable[[int, Tensor], Tensor], inputs: Tensor, experts: Tensor) -> Tensor:
    """Call compute(expert, its rows) for each expert that has any. The results are in the inputs' order."""
    order = experts.argsort()
    groups = inputs[order].split(experts.bincount().tolist())
    output = torch.cat([compute(expert, rows) for expert, rows in enumerate(groups) if len(rows)])
    return torch.empty_like(output).index_copy_(0, order, output)


@dataclass(frozen=True)
class LowRank:
    """One linear layer's LoRA, in float32. Its output y for x becomes (y + x down' up') * gain + shift.

    On a stack of experts, `down` and `up` are stacks too, and there is no gain or shift.
    """

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scaling folded in
    gain: Tensor | None = None
    shift: Tensor | None = None

    @property
    def rank(self) -> int:
        return self.down.shape[-2]

    @property
    def is_stacked(self) -> bool:
        return self.down.ndim == 3

    @property
    def size_bytes(self) -> int:
        return sum(part.nbytes for part in (self.down, self.up, self.gain, self.shift) if part is not None)

    def to(self, device: torch.device) -> "LowRank":
        parts = (self.down, self.up, self.gain, self.shift)
        return LowRank(*(None if part is None else part.to(device).contiguous() for part in parts))  # type: ignore[arg-type]

    def apply(self, x: Tensor, y: Tensor, experts: Tensor | None = None) -> None:
        """Add the update to `y`, the layer's output for `x`, in place. A stack needs each row's expert."""
        x = x.to(self.down)
        if experts is None:
            change = linear(linear(x, self.down), self.up)
        else:
            change = by_expert(self._change_of, x.flatten(0, -2), experts.flatten()).view(y.shape)
        result = y + change.to(y.device)
        if self.gain is not None:
            result *= self.gain.to(y.device)
        if self.shift is not None:
            result += self.shift.to(y.device)
        y.copy_(result)

    def merged(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of a linear layer's weight and bias that include the update."""
        own = self.to(weight.device)
        matrix, offset = torch.addmm(weight.float(), own.up, own.down), bias.float()
        if own.gain is not None:
            matrix, offset = matrix * own.gain[:, None], offset * own.gain
        return matrix.to(weight), (offset if own.shift is None else offset + own.shift).to(bias)

    def _change_of(self, expert: int, x: Tensor) -> Tensor:
        return linear(linear(x, self.down[expert]), self.up[expert])


# By the path of the layer, the router or the stack of experts in the base model.
Updates = Mapping[str, LowRank]


@dataclass(frozen=True)
class BaseLayer:
    """What an adapter needs to know about a linear layer, a router or a stack of experts."""

    shape: tuple[int, int]  # outputs, inputs
    bias: Tensor | None = None
    # A linear module's, in float32 on the CPU; costly, so only asked for when needed.
    weight: Callable[[], Tensor] | None = None
    experts: int = 0  # if set, it stacks that many matrices of the shape

    @property
    def is_bare(self) -> bool:
        """Whether it is a tensor outside any linear module, which only `target_parameters` reaches."""
        return self.weight is None


def base_layers(
    spec: ModelSpec, weights: Weights, dense_at: Callable[[str], Tensor] | None = None
) -> dict[str, BaseLayer]:
    """What an adapter may change, by path. A runner gives `dense_at`, as files may change later."""
    dense_at = dense_at or (lambda path: dense(moved(weights.entry(path).read(), "cpu")))
    layers = {}
    for path, parts in spec.linears_by_path().items():
        shape = (sum(part.outputs for part in parts), parts[0].inputs)
        if weights.entry(path).is_linear:
            layers[path] = BaseLayer(shape, weights.bias(path), partial(dense_at, path))
        else:
            layers[path] = BaseLayer(shape, experts=parts[0].experts)
    return layers


def low_rank(
    base: BaseLayer, a: Tensor, b: Tensor, scaling: float, b_bias: Tensor | None, magnitude: Tensor | None
) -> LowRank:
    """Build a LowRank from peft's tensors. It copies them, so a file that changes later does no harm."""
    down, up = a.to("cpu", torch.float32, copy=True), b.float().cpu() * scaling
    if base.experts:  # peft lays A out by expert and then rank, and B by rank and then expert
        down, up = down.unflatten(0, (base.experts, -1)), up.unflatten(1, (-1, base.experts)).permute(2, 0, 1)
    if magnitude is None:
        return LowRank(down, up, shift=None if b_bias is None else b_bias.float().cpu() * scaling)
    assert base.weight, "peft has no DoRA for a bare tensor"
    gain = magnitude.float().cpu() / torch.addmm(base.weight(), up, down).norm(dim=1)
    # DoRA rescales the weights and leaves the bias as it was.
    return LowRank(down, up, gain, None if base.bias is None else base.bias.float().cpu() * (1 - gain))
