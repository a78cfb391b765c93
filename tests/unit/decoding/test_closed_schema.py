"""A forced tool that the model was never shown gets only the properties that its schema lists."""

from copy import deepcopy

import pytest

from tokenwire_server.decoding.constraints.schema import closed_schema

CITY = {"properties": {"name": {"type": "string"}}, "required": ["name"]}


def test_each_object_that_lists_its_properties_is_closed():
    def trip(city, **more):
        return {"properties": {"stops": {"items": deepcopy(city)}}, "$defs": {"city": deepcopy(city)}, **more}

    closed = {"additionalProperties": False}
    assert closed_schema(trip(CITY)) == trip(CITY | closed, **closed)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        CITY | {"additionalProperties": True},
        CITY | {"required": ["size"]},
        CITY | {"anyOf": [{"required": ["size"]}]},
        {"allOf": [CITY, {"properties": {"size": {}}}]},
    ],
)
def test_an_object_that_needs_more_stays_open(schema):
    assert closed_schema(deepcopy(schema)) == schema
