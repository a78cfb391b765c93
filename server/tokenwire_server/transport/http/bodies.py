"""The rules that all JSON bodies share: exact types, and no parameter ignored."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tokenwire_server.errors import InvalidRequestError, RequestError
from tokenwire_server.limits import MAX_LABEL_BYTES, write_json
from tokenwire_server.request import Constraint

_Item = TypeVar("_Item")

Items = Annotated[list[_Item], Field(fail_fast=True)]  # or a million wrong items make a million errors
Texts = Annotated[Items[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)
    # Parameters that are not supported, with the values at which they ask for nothing.
    neutral: ClassVar[Mapping[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kept = {k: v for k, v in data.items() if v is not None and v not in cls.neutral.get(k, ())}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        first_stray = next((key for key in kept if key not in known), None)
        return {key: value for key, value in kept.items() if key in known or key == first_stray}

    @classmethod
    def read(cls, data: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors(include_url=False, include_input=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
        problems = {
            "extra_forbidden": "is not supported",
            "missing": "is required",
            "model_type": "must be an object",
        }
        problem = problems.get(error["type"]) or error["msg"].removeprefix("Value error, ")
        raise InvalidRequestError(path[1:MAX_LABEL_BYTES] or "body", problem.replace("Input should", "must"))

    def given(self, *names: str, **renamed: str) -> dict[str, Any]:
        """Those of these fields that were set. A keyword maps our name to the body's."""
        values = {ours: getattr(self, theirs) for ours, theirs in ({n: n for n in names} | renamed).items()}
        return {name: value for name, value in values.items() if value is not None}


class _NamedSchema(Body):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False  # every schema is enforced


class ResponseFormat(Body):
    """OpenAI's `response_format`, and Hugging Face's `grammar`, which keeps its schema in `value`."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: _NamedSchema | None = None
    value: Any = None

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        given = len(self.given("json_schema", "value"))
        if given not in {"text": [0], "json_object": [0, 1]}.get(self.type, [1]):
            raise ValueError(
                f"type {self.type!r} takes {'no' if self.type == 'text' else 'one'} json_schema or value"
            )
        if self.type == "regex" and not isinstance(self.value, str):
            raise ValueError("type 'regex' needs a string as its value")
        return self

    def constraint(self) -> Constraint | None:
        if self.type in ("text", "regex"):
            return Constraint("regex", [self.value]) if self.type == "regex" else None
        schema = self.json_schema.definition if self.json_schema else self.value
        schema = {"type": "object"} if schema is None else schema
        return Constraint("json_schema", [schema if isinstance(schema, str) else write_json(schema)])


def in_callers_terms(error: RequestError, names: Mapping[str, str]) -> tuple[str | None, str]:
    """The field at fault as the body spells it, and the message."""
    if not isinstance(error, InvalidRequestError):
        return None, str(error)
    field = error.field.removeprefix("sampling.").removeprefix("output.").removeprefix("chat.")
    field = field.replace("parameters_json_schema", "parameters").replace("arguments_json", "arguments")
    field = names.get(field, field)
    return field, f"{field}: {error.problem}"
