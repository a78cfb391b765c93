"""Translates OpenAI's `response_format` and Hugging Face's `grammar` into a constraint."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tokenwire_server.api.limits import write_json
from tokenwire_server.api.request import Constraint
from tokenwire_server.transport.http.bodies import Body, Json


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
        schema = self._schema()
        return Constraint("json_schema", [schema if isinstance(schema, str) else write_json(schema)])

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
