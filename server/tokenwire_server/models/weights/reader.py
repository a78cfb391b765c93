"""Reads safetensors files into Weights. A checkpoint that these rules do not cover is refused whole."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.api.errors import LoadError, UnsupportedError
from tokenwire_server.models.files.source import COMPILED
from tokenwire_server.models.weights import (
    FLOAT_TYPES,
    Entry,
    Weight,
    Weights,
    bnb,
    fp8,
    gptq_awq,
    int4,
    moved,
    mxfp4,
)
from tokenwire_server.models.weights.cuts import OUTPUTS, Cut
from tokenwire_server.models.weights.names import expert_names, saved_names
from tokenwire_server.models.weights.safetensors import SavedTensor

FORMATS = ("", "nf4", "fp4", "int8", int4.KIND, mxfp4.KIND, fp8.KIND)
_FOUR_BIT_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


@dataclass(frozen=True)
class Outline:
    """What a model's class expects of a checkpoint."""

    weights: Weights  # with every shape and dtype, and no values
    decoder: str  # its path
    head: str
    is_spare: Callable[[str], bool]  # whether a saved tensor has no part in a text's logits
    format: str  # as in Entry, of the tensors that were saved quantized
    settings: Mapping[str, Any]  # config.json's quantization_config
    saved_dtype: torch.dtype


def read_weights(tensors: Iterable[SavedTensor], outline: Outline, device: torch.device) -> Weights:
    """Find each entry's tensors. Raises UnsupportedError if one is missing, of another shape or left over."""
    reader, wanted = _Reader(tensors, outline), outline.weights.entries
    names = defaultdict(list)
    for name, saved in saved_names(wanted, reader.left, outline.decoder, outline.head).items():
        names[wanted[name]].append(saved)
    found = {entry: reader.tied(entry, saved) for entry, saved in names.items()}
    if unused := [name for name in reader.left if not (name in reader.zero_biases or outline.is_spare(name))]:
        raise UnsupportedError(f"it has no use for the tensor {unused[0]}")
    weights = Weights(
        {name: found[entry] for name, entry in wanted.items()}, outline.weights.dtype, frozenset([device])
    )
    return weights.converted(partial(moved, device=device), found.values())


class _Reader:
    def __init__(self, tensors: Iterable[SavedTensor], outline: Outline) -> None:
        self._outline = outline
        self.left: dict[str, SavedTensor] = {}  # the tensors that no entry has taken yet
        self.zero_biases: set[str] = set()  # AutoGPTQ saved one for each layer that has no bias
        for tensor in tensors:
            if self.left.setdefault(tensor.name.replace(COMPILED, ""), tensor) is not tensor:
                raise UnsupportedError(f"the tensor {tensor.name} is saved twice")

    def tied(self, entry: Entry, names: list[str]) -> Entry:
        """An entry that has one name, or several of which one is saved. Qwen3-0.6B saves both, and equal."""
        first, *copies = (
            self._entry(entry, name) for name in [n for n in names if n in self.left] or names[:1]
        )
        for copy in copies:
            one, other = first.read(), copy.read()
            if not (isinstance(one, Tensor) and isinstance(other, Tensor) and one.equal(other)):
                raise UnsupportedError(f"the tied tensors {' and '.join(names)} differ")
        return first

    def _entry(self, entry: Entry, name: str) -> Entry:
        if quantized := self._quantized(entry, name):
            return replace(entry, read=quantized, format=self._outline.format)
        if name in self.left or len(entry.shape) != 3:
            saved = self._floats(name, entry.shape, entry.dtype)
            return replace(
                entry,
                read=lambda: saved.read().to(entry.dtype),
                read_part=lambda cut: saved.read_part(cut).to(entry.dtype),
            )
        count, outputs, inputs = entry.shape
        experts = expert_names(name, count)
        names = [f"{module}.weight" for modules in experts for module in modules]
        shape = (outputs // len(experts[0]), inputs)
        if self._is_fp8(names[0]):
            reads = [self._fp8(each, shape) for each in names]
            return replace(
                entry, read=lambda: fp8.stacked([read() for read in reads], entry.shape), format=fp8.KIND
            )
        parts = [self._floats(each, shape, entry.dtype) for each in names]
        return replace(
            entry, read=partial(_stacked, entry, parts), read_part=partial(_stacked_part, entry, parts)
        )

    def _floats(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> SavedTensor:
        saved, outline = self.left.pop(name, None), self._outline
        if not (saved and saved.shape == shape and saved.dtype in FLOAT_TYPES):
            raise UnsupportedError(f"it finds no floats of the shape {list(shape)} under the name {name}")
        # transformers casts only some of a quantized checkpoint's floats, and which depends on its version.
        if outline.format not in ("", fp8.KIND) and saved.dtype != (
            outline.saved_dtype if dtype == outline.weights.dtype else dtype
        ):
            raise UnsupportedError(f"{name} is {saved.type_name}, unlike its neighbours")
        return saved

    def _quantized(self, entry: Entry, name: str) -> Callable[[], Weight] | None:
        """What reads the entry's codes and scales; None if it was saved as floats."""
        kind, settings, module = self._outline.format, self._outline.settings, name.removesuffix("weight")
        state = f"quant_state.bitsandbytes__{kind}"
        if kind == mxfp4.KIND and f"{name}_blocks" in self.left:
            parts = self._take(f"{name}_", ("blocks", "scales"))
            return lambda: mxfp4.read_stack(**parts(), shape=entry.shape)
        if not entry.is_linear:
            return None
        if self._is_fp8(name):
            return self._fp8(name, entry.shape)
        if f"{name}.{state}" in self.left:
            codes, parts = self._take(name, [""]), self._take(f"{name}.", (*_FOUR_BIT_PARTS, state))
            return lambda: _four_bit(name, entry, codes()[""], parts())
        if kind == "int8" and f"{module}SCB" in self.left:
            if (order := self.left.pop(f"{module}weight_format", None)) and order.read().any():
                raise UnsupportedError(f"{name} is in a tiled order of old versions of bitsandbytes")
            parts = self._take(module, ("weight", "SCB"))
            return lambda: _int8(name, entry, parts())
        if kind == int4.KIND and name not in self.left:
            parts = self._take(module, gptq_awq.TENSORS[settings["quant_method"]])
            self.zero_biases.add(f"{module}bias")
            return lambda: _int4(entry, settings, parts())
        return None

    def _is_fp8(self, name: str) -> bool:
        saved = self.left.get(name)
        return bool(self._outline.format == fp8.KIND and saved and saved.dtype == torch.float8_e4m3fn)

    def _fp8(self, name: str, shape: tuple[int, ...]) -> Callable[[], fp8.Fp8]:
        if not (self._is_fp8(name) and (scheme := fp8.scheme_of(self._outline.settings))):
            raise UnsupportedError(f"it finds no FP8 codes under the name {name}")
        parts = self._take(name.removesuffix("weight"), fp8.TENSORS)

        def read() -> fp8.Fp8:
            try:
                return scheme.read(parts(), shape)
            except ValueError as error:
                raise LoadError(f"cannot read {name}: {error}") from error

        return read

    def _take(self, stem: str, ends: Collection[str]) -> Callable[[], dict[str, Tensor]]:
        parts = {end: self.left.pop(stem + end) for end in ends if stem + end in self.left}
        if not (parts and all(part.dtype for part in parts.values())):
            raise UnsupportedError(f"it finds no codes and scales for {stem}")
        return lambda: {end: part.read() for end, part in parts.items()}


def _stacked(entry: Entry, parts: list[SavedTensor]) -> Tensor:
    stack = torch.empty(entry.shape, dtype=entry.dtype)
    for rows, part in zip(stack.view(len(parts), *parts[0].shape), parts, strict=True):
        rows.copy_(part.read())
    return stack


def _stacked_part(entry: Entry, parts: list[SavedTensor], cut: Cut) -> Tensor:
    """Each expert is saved as one matrix, or as two that each have half of its outputs."""
    (height, _), each = parts[0].shape, len(parts) // entry.shape[0]
    halves = [Cut(OUTPUTS, cut.indices[cut.indices // height == half] % height) for half in range(each)]
    cuts = cycle(halves if cut.axis == OUTPUTS else [cut])
    rows = torch.cat([part.read_part(own).to(entry.dtype) for part, own in zip(parts, cuts, strict=False)])
    return rows.view(cut.of_shape(entry.shape))


def _four_bit(name: str, entry: Entry, codes: Tensor, parts: dict[str, Tensor]) -> Weight:
    state = bnb.bitsandbytes().functional.QuantState.from_dict(parts, torch.device("cpu"))
    if tuple(state.shape) != entry.shape:
        raise LoadError(
            f"{name} has the shape {list(state.shape)}, where config.json needs {list(entry.shape)}"
        )
    return bnb.from_four_bit(codes, state)


def _int8(name: str, entry: Entry, parts: dict[str, Tensor]) -> Weight:
    codes = parts["weight"]
    if (codes.dtype, codes.shape) != (torch.int8, entry.shape):
        raise LoadError(f"{name} is not {list(entry.shape)} int8 codes")
    return bnb.from_int8(codes, parts["SCB"])


def _int4(entry: Entry, settings: Mapping[str, Any], parts: dict[str, Tensor]) -> Weight:
    weight = gptq_awq.read_weight(settings, parts, entry.shape)
    return weight.to(entry.dtype) if isinstance(weight, Tensor) else weight
