"""Resolves the model name in a request to the served model or a named adapter."""

from dataclasses import dataclass

from tokenwire_server.api.errors import NotFoundError
from tokenwire_server.api.limits import MAX_LABEL_BYTES
from tokenwire_server.config.settings import Config
from tokenwire_server.serving.served_models import BASE, ModelCard
from tokenwire_server.serving.service import Service

# What Hugging Face's clients and examples send when they have only an address.
_PLACEHOLDERS = ("", "dummy", "tgi")


@dataclass(frozen=True)
class Model:
    """A resolved model name."""

    name: str
    adapter: str
    card: ModelCard


class Models:
    def __init__(self, service: Service, config: Config) -> None:
        self._service = service
        self._served_names = [*config.model_name, config.model]

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._served_names, *self._service.models().names()]))

    @property
    def context_tokens(self) -> int:
        return self._service.info().execution.context_tokens

    def find(self, name: str) -> Model:
        models = self._service.models()
        adapter = name if name == BASE or name in models.named else ""
        if not adapter and name not in self._served_names:
            if name not in _PLACEHOLDERS:
                known = ", ".join(self.names())
                raise NotFoundError(f"there is no model {name[:MAX_LABEL_BYTES]!r}; the server has {known}")
            name = self._served_names[0]
        return Model(name, adapter, models.find(adapter))
