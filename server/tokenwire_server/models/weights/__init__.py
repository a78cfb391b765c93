"""Weights: a model's tensors by name, each in the format that it is computed from."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from tokenwire_server.api.errors import StartupError, UnsupportedError
from tokenwire_server.config.resources import available_memory
from tokenwire_server.models.weights.bnb import Quantized
from tokenwire_server.models.weights.cuts import Cut
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.models.weights.int4 import Int4
from tokenwire_server.models.weights.mxfp4 import Mxfp4

log = logging.getLogger(__name__)

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
DEQUANTIZED = "the quantized weights are dequantized, as no kernel in use can read them in this format"

Weight = Tensor | Quantized | Int4 | Mxfp4 | Fp8
_Weight = TypeVar("_Weight", bound=Weight)


@dataclass(frozen=True, eq=False)
class Entry:
    """One tensor, which is read only when a runner asks for it. Tied weights share an entry."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # of its values, once any codes are dequantized
    read: Callable[[], Weight]
    format: str = ""  # nf4, fp4, int8, int4, mxfp4 or fp8; empty for floats
    is_linear: bool = False  # a linear module's weight, and not a bare parameter
    read_part: Callable[[Cut], Weight] | None = None  # if a cut's ascending indices can be read alone

    def part(self, cut: Cut) -> "Entry":
        def read() -> Weight:
            if not self.read_part:
                return cast(Weight, cut(self.read()))
            ascending = np.sort(cut.indices)
            weight = self.read_part(Cut(cut.axis, ascending))
            order = ascending.searchsorted(cut.indices)
            return weight if (ascending == cut.indices).all() else Cut(cut.axis, order)(weight)

        return replace(self, shape=cut.of_shape(self.shape), read=read, read_part=None)


@dataclass(frozen=True)
class Weights:
    """Entries by their names in transformers' class. A runner reads each once and changes none."""

    entries: Mapping[str, Entry]
    dtype: torch.dtype
    devices: frozenset[torch.device]

    def entry(self, path: str) -> Entry:
        """The tensor at a spec's path, or the weight of the module there."""
        if not (entry := self.entries.get(path) or self.entries.get(f"{path}.weight")):
            raise UnsupportedError(f"it finds no weights at {path}")
        return entry

    def bias_entry(self, path: str) -> Entry | None:
        return self.entries.get(f"{path}.bias") or self.entries.get(f"{path}_bias")

    def floats(self, path: str) -> Tensor:
        """A tensor that is never quantized, such as a norm's weight."""
        weight = self.entry(path).read()
        assert isinstance(weight, Tensor)
        return weight

    def bias(self, path: str) -> Tensor | None:
        bias = entry.read() if (entry := self.bias_entry(path)) else None
        assert isinstance(bias, Tensor | None)
        return bias

    def converted(self, convert: Callable[[Any], Weight], chosen: Collection[Entry], **changes: Any) -> Self:
        """Weights whose `chosen` entries go through the elementwise `convert`, and get these fields."""

        def converting(entry: Entry) -> Entry:
            whole, part = entry.read, entry.read_part
            read_part = part and (lambda cut: convert(part(cut)))
            return replace(entry, read=lambda: convert(whole()), read_part=read_part, **changes)

        return self.replaced({entry: converting(entry) for entry in chosen})

    def replaced(self, new: Mapping[Entry, Entry]) -> Self:
        return replace(self, entries={name: new.get(entry, entry) for name, entry in self.entries.items()})

    def cast(self, dtype: torch.dtype) -> Self:
        """In another dtype. Tensors that the model keeps in float32 stay so."""
        chosen = {entry for entry in self.entries.values() if entry.dtype == self.dtype != dtype}
        new = self.converted(lambda w: w.to(dtype) if isinstance(w, Tensor) else w, chosen, dtype=dtype)
        return replace(new, dtype=dtype)

    def dequantized(self, *formats: str) -> Self:
        """With the entries of those formats as floats."""
        if not (chosen := {entry for entry in self.entries.values() if entry.format in formats}):
            return self
        size = sum(math.prod(entry.shape) for entry in chosen) * self.dtype.itemsize
        check_room_to_dequantize(size, on_cpu=torch.device("cpu") in self.devices)
        return self.converted(lambda weight: dense(weight, self.dtype), chosen, format="")


def dense(weight: Weight, dtype: torch.dtype = torch.float32) -> Tensor:
    return (weight if isinstance(weight, Tensor) else weight.dense()).to(dtype)


def moved(weight: _Weight, device: torch.device | str) -> _Weight:
    if isinstance(weight, Tensor):
        return weight.to(device)  # type: ignore[return-value]
    tensors: Any = {name: part.to(device) for name, part in vars(weight).items() if isinstance(part, Tensor)}
    return replace(weight, **tensors)


def check_room_to_dequantize(size: int, on_cpu: bool) -> None:
    """A card that lacks the room raises an error itself, but the kernel would kill the process."""
    if on_cpu and size > (free := available_memory()):
        raise StartupError(
            f"{DEQUANTIZED}; they need {size / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB of memory is "
            "free. Give it more, or try --runner native, which says why if it cannot run"
        )
    log.warning("%s; they take %.1f GiB", DEQUANTIZED, size / 2**30)
