"""Translates `response_format`, Hugging Face's `grammar` and vLLM's `structured_outputs` to a constraint."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_CHOICES, write_json
from tokenwire_server.api.request import Constraint
from tokenwire_server.transport.http.body.base import Body, Items, Json

_STRUCTURED_FIELD_NAMES = {
    "json_schema": "structured_outputs.json",
    "regex": "structured_outputs.regex",
    "choices": "structured_outputs.choice",
    "lark_grammar": "structured_outputs.grammar",
}


def schema_constraint(schema: Any) -> Constraint:
    return Constraint("json_schema", [schema if isinstance(schema, str) else write_json(schema)])


class _NamedSchema(Body):
    name: str = ""
    description: str = ""
    definition: Json = Field(alias="schema")
    strict: bool = False  # every schema is enforced


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: _NamedSchema | None = None
    value: Any = None  # where Hugging Face keeps a schema or a pattern

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        count = len(self.set_values("json_schema", "value"))
        if self.type == "text" and count:
            raise ValueError("type 'text' takes no json_schema or value")
        if self.type == "regex" and not isinstance(self.value, str):
            raise ValueError("type 'regex' needs a string as its value")
        if count > 1 or (count == 0 and self.type in ("json", "json_schema")):
            raise ValueError(f"type {self.type!r} takes one of json_schema and value")
        return self

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        if self.type == "regex":
            return Constraint("regex", [self.value])
        return schema_constraint(self._schema())

    def _schema(self) -> Any:
        if self.json_schema:
            return self.json_schema.definition
        match self.value:
            case None:
                return {"type": "object"}
            # A named schema. Read as a schema itself, it would allow any JSON.
            case {"schema": schema, **rest} if rest.keys() <= _NamedSchema.model_fields.keys():
                return schema
        return self.value


class StructuredOutputs(Body):
    json_schema: Any = Field(default=None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = Field(default=None, max_length=MAX_CHOICES)
    grammar: str | None = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if len(self.set_values("json_schema", "regex", "choice", "grammar")) != 1:
            raise ValueError("takes one of json, regex, choice and grammar")
        return self

    def constraint(self) -> Constraint:
        if self.regex is not None:
            return Constraint("regex", [self.regex])
        if self.choice is not None:
            return Constraint("choices", self.choice)
        if self.grammar is not None:
            return Constraint("lark_grammar", [self.grammar])
        return schema_constraint(self.json_schema)


def one_constraint(
    own: Constraint | None, own_field: str, structured: StructuredOutputs | None, prefix: str = ""
) -> tuple[Constraint | None, dict[str, str]]:
    """A body's constraint, from its API's own field or from `structured_outputs`, and that field's names."""
    if structured is None:
        return own, dict.fromkeys(_STRUCTURED_FIELD_NAMES, prefix + own_field)
    if own:
        raise InvalidRequestError(f"{prefix}structured_outputs", f"cannot go with {own_field}")
    return structured.constraint(), {kind: prefix + name for kind, name in _STRUCTURED_FIELD_NAMES.items()}
