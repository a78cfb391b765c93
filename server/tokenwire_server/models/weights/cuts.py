"""A part of a tensor along one axis, in any format of weights."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.models.weights.int4 import Int4

OUTPUTS, INPUTS = -2, -1  # the axes of a matrix, or of a stack of them


@dataclass(frozen=True, eq=False)
class Cut:
    axis: int  # from the end
    indices: NDArray[np.int64]  # distinct. A quantized matrix's inputs must be one run

    def __call__(self, weight: Any) -> Any:
        """A copy of that part, so that the whole can be freed."""
        if isinstance(weight, Tensor):
            return weight.index_select(self.axis, torch.from_numpy(self.indices).to(weight.device))
        if self.axis == INPUTS:
            return _inputs_of(weight, int(self.indices[0]), len(self.indices))
        return replace(weight, **{name: self(part) for name, part in _by_row(weight).items()})

    def of_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.axis], len(self.indices), *shape[self.axis :][1:])

    def runs(self) -> list[range]:
        ends = np.flatnonzero(np.diff(self.indices) != 1) + 1
        return [range(run[0], run[-1] + 1) for run in np.split(self.indices, ends) if len(run)]


def _by_row(weight: Any) -> dict[str, Tensor]:
    return {name: part for name, part in vars(weight).items() if name in ("codes", "scales", "zeros")}


def _inputs_of(weight: Any, start: int, count: int) -> Any:
    """A block that the cut would divide becomes smaller ones with the same scale, so no value changes."""
    if isinstance(weight, Int4) and weight.order is not None:
        raise UnsupportedError("the inputs of an act-order layer cannot be split")
    parts = _by_row(weight)
    codes = parts.pop("codes")
    per_byte = 1 if isinstance(weight, Fp8) or codes.dtype == torch.int8 else 2
    if count % per_byte:
        raise UnsupportedError(f"a 4-bit layer cannot be split into an odd width of {count}")
    changes: dict[str, Any] = {"codes": codes.narrow(-1, start // per_byte, count // per_byte).clone()}
    if (blocks := weight.scales.shape[-1]) > 1:
        block = weight.block if isinstance(weight, Fp8) else codes.shape[-1] * per_byte // blocks
        smaller = math.gcd(block, count)
        kept = Cut(INPUTS, np.arange(start, start + count, smaller) // block)
        changes |= {name: kept(part) for name, part in parts.items()}
        changes |= {"block": smaller} if isinstance(weight, Fp8) else {}
    return replace(weight, **changes)
