"""The models that a request can name: the served one, its base, and each named adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tokenwire_server.api.errors import NotFoundError
from tokenwire_server.api.limits import MAX_LABEL_BYTES, check_size
from tokenwire_server.api.reply import AdapterInfo

_Model = TypeVar("_Model")

BASE = "@base"  # asks for the base alone; no adapter's name can hold an @
_MAX_LISTED_CHARACTERS = 2000  # an error has to fit in gRPC metadata


@dataclass(frozen=True)
class ModelCard:
    """What the front end knows of one model."""

    fingerprint: str
    special_ids: frozenset[int]
    named_tokens: Mapping[str, str | None]
    do_sample_temperature: float
    adapter: AdapterInfo | None  # set for a named adapter


@dataclass(frozen=True)
class ServedModels(Generic[_Model]):
    served: _Model
    base: _Model | None
    why_no_base: str = ""
    named: Mapping[str, _Model] = field(default_factory=dict)

    def names(self) -> list[str]:
        return sorted(self.named)

    def find(self, name: str) -> _Model:
        if name != BASE:
            return self.find_named(name) if name else self.served
        if self.base is None:
            raise NotFoundError(f"the base cannot be asked for: {self.why_no_base}")
        return self.base

    def find_named(self, name: str) -> _Model:
        check_size("adapter", len(name.encode()), MAX_LABEL_BYTES, "bytes")
        if (model := self.named.get(name)) is None:
            known = ", ".join(self.names()) or "none"
            if len(known) > _MAX_LISTED_CHARACTERS:
                known = f"{len(self.named)} adapters, which GetModelInfo lists"
            raise NotFoundError(f"there is no adapter {name!r}; the server has {known}")
        return model
