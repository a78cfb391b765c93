"""An adapter's changes to a vision tower: LoRA on its linear layers, and modules that were saved whole."""

import copy
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor

from tokenwire_server.api.errors import LoadError
from tokenwire_server.hf.lora.hooks import adaptable_layers
from tokenwire_server.hf.lora.plain import LORA_TENSOR, read_update
from tokenwire_server.hf.module_tree import ModuleTree
from tokenwire_server.hf.vision.int8 import Int8Linear
from tokenwire_server.models.lora.files import AdapterFiles
from tokenwire_server.models.lora.low_rank import LowRank

# These settings bring whole tensors, or none for a tower.
_PLAIN_ENOUGH = {"bias", "modules_to_save", "trainable_token_indices"}
# What differs between the names that versions of transformers and peft give one tensor.
_VARYING = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.|(?<=\.)base_layer\.")


@dataclass(frozen=True)
class TowerAdapter:
    """The tensors of an adapter that text does not pass through, by their saved names."""

    tensors: dict[str, Tensor]
    files: AdapterFiles  # for its settings

    @classmethod
    def read(cls, files: AdapterFiles, tree: ModuleTree) -> Self | None:
        files = files.only(tree.is_left_out)
        return cls(files.tensors(), files) if files.saved else None

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def rank(self) -> int:
        return max((len(tensor) for name, tensor in self.tensors.items() if ".lora_A." in name), default=0)

    def applied_to(self, tower: Any) -> Any:
        """A copy of the tower with this adapter. It shares every weight that the adapter does not replace."""
        weights = {_plain(name): name for name, _ in chain(tower.named_parameters(), tower.named_buffers())}
        parts = {name.partition(".")[0] for name in weights}
        tensors = {n: t for n, t in self.tensors.items() if _plain(n).partition(".")[0] in parts}
        if not tensors:
            return tower
        if settings := set(self.files.beyond_plain_lora()) - _PLAIN_ENOUGH:
            raise LoadError(f"the adapter uses {', '.join(sorted(settings))} on the tower; merge it")
        model = copy.deepcopy(tower, {id(each): each for each in chain(tower.parameters(), tower.buffers())})
        loras: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise LoadError(f"the adapter's tensor {name} is not finite")
            if match := LORA_TENSOR.fullmatch(name):
                loras[match[1]][match[2]] = tensor
            else:
                _replace(model, weights.get(_plain(name)), name, tensor)
        layers = {_plain(path): (path, layer) for path, layer in adaptable_layers(model).items()}
        for target, lora in loras.items():
            if _plain(target) not in layers:
                raise LoadError(f"the adapter has LoRA on {target}, which is no linear layer of the tower")
            path, layer = layers[_plain(target)]
            update = read_update(self.files.config, target, layer, lora).to(model.device)
            model.get_submodule(path).register_forward_hook(partial(_add, update))
        return model


def _plain(name: str) -> str:
    return _VARYING.sub("", name)


def _replace(model: Any, path: str | None, saved: str, tensor: Tensor) -> None:
    owner, _, name = (path or "").rpartition(".")
    old = getattr(model.get_submodule(owner), name, None)
    if old is None or old.shape != tensor.shape or not old.is_floating_point():
        raise LoadError(f"the adapter's tensor {saved} matches none of the tower")
    new = tensor.to(old.device, old.dtype)
    is_parameter = isinstance(old, torch.nn.Parameter)
    setattr(model.get_submodule(owner), name, torch.nn.Parameter(new, False) if is_parameter else new)
    if isinstance(layer := model.get_submodule(owner), Int8Linear):
        layer.round_weight()


def _add(update: LowRank, _: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    update.apply(inputs[0], output)
