"""`GET /openapi.json`: the application's routes, with the schemas of the models that parse their bodies."""

from collections.abc import Mapping, Sequence
from enum import Enum

from pydantic.json_schema import GenerateJsonSchema, models_json_schema
from pydantic_core import core_schema
from starlette import routing

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.reply import VERSION
from tokenwire_server.config.settings import Config
from tokenwire_server.transport.http.body.base import Body, Json
from tokenwire_server.transport.http.endpoint import Endpoint
from tokenwire_server.transport.http.route import Route

_JSON = "application/json"
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
# pydantic tells two models of one name apart by their modules.
_OWN_MODULES = __name__.removesuffix("openapi").replace(".", "__")


class _BodySchemas(GenerateJsonSchema):
    """Writes a model's schema as a caller sees it. Docstrings and Python's own defaults are left out."""

    def model_schema(self, schema: core_schema.ModelSchema) -> Json:
        described = super().model_schema(schema)
        properties = described["properties"]
        for name, values in schema["cls"].neutral.items():
            allowed = {"enum": list(values)} if isinstance(values, Sequence) else {}
            properties.setdefault(name, allowed | {"description": "Accepted, and has no effect."})
        required = {"required": described["required"]} if "required" in described else {}
        return {"type": "object", "properties": properties, **required, "additionalProperties": False}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> Json:
        if isinstance(schema.get("default"), Body | Enum | None):
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def normalize_name(self, name: str) -> str:
        words = super().normalize_name(name).removeprefix(_OWN_MODULES).split("_")
        return "".join(word[:1].upper() + word[1:] for word in words)


def describe(routes: Sequence[routing.Route], config: Config) -> Json:
    calls = [route.endpoint.route for route in routes if isinstance(route.endpoint, Endpoint)]
    references, schemas = models_json_schema(
        [(body, "validation") for body in dict.fromkeys(body for call in calls for body in call.bodies)],
        ref_template="#/components/schemas/{model}",
        schema_generator=_BodySchemas,
    )
    by_body: dict[object, Json] = {body: reference for (body, _), reference in references.items()}
    paths: dict[str, Json] = {}
    for route in routes:
        operations = paths.setdefault(route.path_format, {})
        if isinstance(route.endpoint, Endpoint):
            call = route.endpoint.route
            operations[call.verb.lower()] = _operation(call, list(route.param_convertors), by_body)
        else:
            operations["get"] = {
                "summary": route.name,
                "security": [],
                "responses": {"200": {"description": "OK"}},
            }
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenwire", "version": VERSION},
        "paths": paths,
        "security": [{name: []} for name in _KEYS if config.api_key_file],
        "components": {"schemas": schemas["$defs"], "securitySchemes": _KEYS},
    }


def _operation(route: Route, in_path: Sequence[str], references: Mapping[object, Json]) -> Json:
    replies: Json = {_JSON: {}}
    if any("stream" in body.model_fields for body in route.bodies):
        replies["text/event-stream"] = {}
    error = route.api.describe_error(InvalidRequestError("model", "must be a valid string"))
    operation: Json = {
        "summary": route.summary,
        "parameters": [
            *(
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in in_path
            ),
            *({"name": name, "in": "query", "schema": {"const": only}} for name, only in route.query.items()),
        ],
        "responses": {
            "200": {"description": "The reply", "content": replies},
            "default": {
                "description": f"An error, in {route.api.name}'s form",
                "content": {_JSON: {"example": error}},
            },
        },
    }
    if bodies := [references[body] for body in route.bodies]:
        schema = {"anyOf": bodies} if len(bodies) > 1 else bodies[0]
        operation["requestBody"] = {"required": True, "content": {_JSON: {"schema": schema}}}
    return operation
