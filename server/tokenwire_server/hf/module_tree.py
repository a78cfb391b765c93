"""The names of a loaded model's modules and parameters, as plain data that outlives the model."""

import re
from dataclasses import dataclass
from typing import Any, Self

from torch.nn import Embedding

# For towers that the loaded class never had, as when a text-only base meets a multimodal model's adapter.
_TOWER = re.compile(r"(model\.)?\w*(vision|visual|audio|multi_modal|connector)\w*\.")


def is_in_tower(tensor: str) -> bool:
    """Whether a saved name is that of a tower's or a projector's tensor, in the usual families."""
    return bool(_TOWER.match(tensor))


@dataclass(frozen=True)
class ModuleTree:
    """A model's paths, and which of them are its decoder, embeddings and head."""

    modules: tuple[str, ...]
    parameters: tuple[str, ...]
    decoder: str
    embeddings: str  # the first table
    head: str | None
    unused: tuple[str, ...]  # patterns of saved tensors that the class is known not to need

    @classmethod
    def of(cls, model: Any) -> Self:
        paths = {module: path for path, module in model.named_modules()}
        return cls(
            modules=tuple(filter(None, paths.values())),
            parameters=tuple(name for name, _ in model.named_parameters(remove_duplicate=False)),
            decoder=paths.get(model.get_decoder(), ""),
            embeddings=next((path for module, path in paths.items() if isinstance(module, Embedding)), ""),
            head=paths.get(model.get_output_embeddings()),
            unused=tuple(model._keys_to_ignore_on_load_unexpected or ()),
        )

    def is_left_out(self, tensor: str) -> bool:
        """Whether a saved tensor belongs to a module that text does not pass through, such as a tower."""
        if not (is_in_tower(tensor) or any(re.search(pattern, tensor) for pattern in self.unused)):
            return False
        owner = re.split(r"\.(?:lora_|base_layer\.|[^.]*$)", tensor)[0]
        return not any(name.startswith(f"{owner}.") for name in self.parameters)
