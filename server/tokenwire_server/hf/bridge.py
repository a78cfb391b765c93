"""The bridge from a transformers model to plain data: its ModelSpec and its Weights."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.hf.quantized.bnb_layers import is_quantized, linear_shape, quantized_parts
from tokenwire_server.hf.quantized.packed_tensor import PackedTensor
from tokenwire_server.models import families
from tokenwire_server.models.spec import ModelSpec
from tokenwire_server.models.weights import FLOAT_TYPES, Entry, Weight, Weights


def decoder_path(model: Any) -> str:
    """The path of the module that has the embeddings and the layers. An embedder's is empty."""
    return _path_of(model, model.get_input_embeddings()).rpartition(".")[0]


def _path_of(model: Any, module: torch.nn.Module) -> str:
    return str(next(path for path, each in model.named_modules() if each is module))


class _Held(dict[str, Any]):
    """Tensors, codes with their scales, and bitsandbytes' layers, by the weight's name."""

    is_releasing = False

    def read(self, name: str, is_matrix: bool) -> Weight:
        if name not in self:
            raise UnsupportedError("an earlier attempt has taken the weights")
        held = self.pop(name) if self.is_releasing and is_matrix else self[name]
        weight: Weight = quantized_parts(held) if isinstance(held, torch.nn.Module) else held
        if name not in self and isinstance(held, torch.nn.Module):
            vars(held).clear()  # a cycle between the layer and its weight would keep the codes in memory
        return weight


class WeightBridge:
    """Shares the tensors of the modules at `roots`. The head goes first, so that a tied entry is linear."""

    def __init__(self, model: Any, roots: Iterable[str | None]) -> None:
        self._held = _Held()
        entries, by_memory, devices = {}, dict[object, Entry](), set()
        for name, module, tensor in self._tensors(model, roots):
            memory = (tensor.data_ptr() or id(tensor), tensor.shape)  # which tied weights share
            entries[name] = by_memory[memory] = by_memory.get(memory) or self._entry(
                name, module, tensor, model.dtype
            )
            devices.add(tensor.device)
        self.weights = Weights(entries, model.dtype, frozenset(devices))

    def release(self) -> None:
        """From now on let go of each matrix as it is read, so that memory never holds it twice."""
        self._held.is_releasing = True

    def _tensors(self, model: Any, roots: Iterable[str | None]) -> Iterator[tuple[str, Any, Any]]:
        for root in roots:
            if root is not None:
                for path, module in model.get_submodule(root).named_modules(prefix=root):
                    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                        if tensor is not None and name not in module._non_persistent_buffers_set:
                            yield f"{path}.{name}".lstrip("."), module, tensor

    def _entry(self, name: str, module: Any, tensor: Any, dtype: torch.dtype) -> Entry:
        is_linear = bool(linear_shape(module)) and tensor is module.weight
        # Biases, norms and convolutions are small, and may be read again.
        is_matrix = tensor.ndim > 1 and not (name.endswith("bias") or isinstance(module, torch.nn.Conv1d))
        shape, read = tuple(tensor.shape), partial(self._held.read, name, is_matrix)
        if is_linear and is_quantized(module):
            self._held[name] = module
            return Entry(linear_shape(module) or (), dtype, read, getattr(tensor, "quant_type", "int8"), True)
        is_known = is_quantized(module) or type(module).__module__.startswith(("torch.", "transformers."))
        if not (is_known and tensor.dtype in FLOAT_TYPES):  # as a quantizer that we do not know leaves it
            raise UnsupportedError(f"it has no {type(module).__name__} layer, as at {name}")
        is_packed = isinstance(tensor, PackedTensor)
        self._held[name] = tensor.packed if is_packed else tensor.data
        return Entry(shape, tensor.dtype, read, tensor.kind if is_packed else "", is_linear)


class Bridge(WeightBridge):
    """A decoder's weights and spec. Raises UnsupportedError, with the cause, if it has no spec."""

    def __init__(self, model: Any, with_head: bool = True) -> None:
        _check_family(model)
        self.decoder_path = decoder_path(model)
        self.head_path = _path_of(model, model.get_output_embeddings()) if with_head else None
        super().__init__(model, (self.head_path, self.decoder_path))
        self.spec: ModelSpec = families.describe(
            model.config, self.weights, self.decoder_path, self.head_path
        )


def check_own_class(model: Any) -> None:
    # Remote code may take the name of one of transformers' classes and compute something else.
    if not type(model).__module__.startswith("transformers.models."):
        raise UnsupportedError(f"{type(model).__name__} is not one of transformers' own classes")


def _check_family(model: Any) -> None:
    check_own_class(model)
    if not families.family_of(model.config):
        raise UnsupportedError(f"{type(model).__name__} is not in its table of families")
    # transformers limits a prompt's Mamba time steps and not a reply's, so no one answer would be right.
    # The limit is read from the module, as older versions make Nemotron-H's from `time_step_min`.
    for module in model.modules():
        if (limit := tuple(getattr(module, "time_step_limit", None) or (0, math.inf))) != (0, math.inf):
            raise UnsupportedError(f"it cannot run a model with time_step_limit {limit}")
