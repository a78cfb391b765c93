"""What the engine process of a reload is told about the model that it replaces."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tokenwire_server.api.errors import LoadError
from tokenwire_server.api.reply import Execution


@dataclass(frozen=True)
class Shape:
    """What a reload may not change, since callers rely on it."""

    task: str
    model_type: str
    tensors: Mapping[str, tuple[int, ...]]
    vocabulary: bytes  # a digest

    @classmethod
    def of(cls, task: str, model_type: str, skeleton: Any, tokenizer: Any) -> Self:
        """The `skeleton` gives the tensors, since files name and pack the same ones in several ways."""
        parameters = skeleton.named_parameters(remove_duplicate=False) if skeleton else ()
        tensors = {name: tuple(parameter.shape) for name, parameter in parameters}
        vocabulary = json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()
        return cls(task, model_type, tensors, hashlib.sha256(vocabulary).digest())

    def check_same(self, new: Self) -> None:
        pairs: dict[str, tuple[object, object]] = {
            "task": (new.task, self.task),
            "model_type": (new.model_type, self.model_type),
        }
        for name in {**self.tensors, **new.tensors}:
            pairs[name] = new.tensors.get(name, "absent"), self.tensors.get(name, "absent")
        for name, (theirs, ours) in pairs.items():
            if theirs != ours:
                raise LoadError(
                    f"its {name} is {theirs}, and the served model's is {ours}; another shape needs a restart"
                )
        if new.vocabulary != self.vocabulary:
            raise LoadError("its tokenizer has another vocabulary than the served one, which needs a restart")


class KeptAdapter(NamedTuple):
    """A named adapter, to be read again for the new weights."""

    name: str
    source: str
    digest: str


@dataclass(frozen=True)
class Predecessor:
    shape: Shape
    execution: Execution
    parts: Mapping[str, str]  # a digest of each thing beside the weights that may differ, by its name
    adapters: Sequence[KeptAdapter]
    last_adapter_version: int
