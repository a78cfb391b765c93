"""The base of all JSON request bodies: strict types, and no parameter silently ignored."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cache, reduce
from itertools import islice
from operator import or_
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
    create_model,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import MAX_LABEL_BYTES
from tokenwire_server.api.request import SAMPLING_TYPES, TRUNCATIONS, Truncation

MAX_IGNORED_FIELDS = 32
_Item = TypeVar("_Item")
_Body = TypeVar("_Body", bound="Body")
# These replace pydantic's messages, which use Python's terms.
_PROBLEMS = {
    "missing": "is required",
    "model_type": "must be an object",
    "dict_type": "must be an object",
    "too_long": "has {actual_length} entries, and the limit is {max_length}",
}


class _OrString(BeforeValidator):
    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, describe: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return {"anyOf": [{"type": "string"}, describe(schema)]}


def string_or_list(of: str, as_entry: Callable[[str], object]) -> BeforeValidator:
    """Validates a list, for which a lone string may stand as its one entry."""

    def as_list(value: object) -> object:
        if not isinstance(value, str | list):
            raise ValueError(f"must be a string or a list of {of}")
        return [as_entry(value)] if isinstance(value, str) else value

    return _OrString(as_list)


def _as_biases(value: object) -> dict[int, float]:
    if not isinstance(value, dict) or not all(
        re.fullmatch(r"[0-9]{1,10}", key) and type(bias) in (int, float) for key, bias in value.items()
    ):
        raise ValueError('must map token ids to numbers, such as {"42": -100}')
    return {int(key): bias for key, bias in value.items()}


def as_truncation(value: object) -> Truncation:
    if not (isinstance(value, str) and value in TRUNCATIONS):
        raise ValueError(f"must be one of {', '.join(TRUNCATIONS)}")
    return TRUNCATIONS[value]


class _Anything:
    def __contains__(self, _: object) -> bool:
        return True


Json = dict[str, Any]
Neutral = Mapping[str, Container[Any]]
ANY = _Anything()  # the neutral values of a field that cannot change a reply
Items = Annotated[list[_Item], Field(fail_fast=True)]  # one error, even for a million wrong items
Texts = Annotated[Items[str], string_or_list("strings", str)]
TruncationName = Annotated[
    Truncation, BeforeValidator(as_truncation), WithJsonSchema({"enum": [*TRUNCATIONS]})
]
# The types of the sampling parameters in JSON. Only those that are not plain scalars differ from Sampling's.
_JSON_TYPES: dict[str, Any] = SAMPLING_TYPES | {
    "seed": Annotated[int, Field(ge=-(2**63), lt=2**63)],
    "top_k": Annotated[int, AfterValidator(lambda k: 0 if k == -1 else k)],  # vLLM's word for no limit
    "logit_bias": Annotated[Any, BeforeValidator(_as_biases, dict[str, float])],
    "stop": Texts,
    "stop_token_ids": Items[int],
}


class Body(BaseModel):
    """A JSON object. Nulls and neutral values are dropped, and other unknown keys are set aside."""

    model_config = ConfigDict(strict=True, extra="allow", frozen=True)
    # Unsupported parameters, each with the values at which it has no effect and so is accepted.
    neutral: ClassVar[Neutral] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        kept = {k: v for k, v in data.items() if v is not None and v not in cls.neutral.get(k, ())}
        if kept.keys() <= (known := _keys_of(cls)):
            return kept
        # Keep one unknown key more than a reply can name, which is enough to refuse the call.
        unknown = set(islice((key for key in kept if key not in known), MAX_IGNORED_FIELDS + 1))
        return {key: value for key, value in kept.items() if key in known or key in unknown}

    @classmethod
    def read(cls, data: Json) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors(include_url=False, include_input=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
        if wording := _PROBLEMS.get(error["type"]):
            problem = wording.format_map(error.get("ctx", {}))
        else:
            problem = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
        raise InvalidRequestError(path[1:MAX_LABEL_BYTES] or "body", problem)

    def unknown_fields(self, prefix: str = "") -> Iterator[str]:
        """The paths of the keys that were set aside, here and in nested bodies."""
        for name, value in vars(self).items():
            if not value or type(value) is str:  # most are, and pydantic's isinstance is slow
                continue
            if isinstance(value, Body):
                yield from value.unknown_fields(f"{prefix}{name}.")
            elif isinstance(value, list) and isinstance(value[0], Body):
                for index, item in enumerate(value):
                    yield from item.unknown_fields(f"{prefix}{name}[{index}].")
        for key in self.model_extra or ():
            yield (prefix + key[:MAX_LABEL_BYTES])[:MAX_LABEL_BYTES]

    def set_values(self, *names: str, **renamed: str) -> Json:
        """The values of those of these fields that are set. A keyword maps the API's name to the body's."""
        values = {
            api_name: getattr(self, body_name)
            for api_name, body_name in ({n: n for n in names} | renamed).items()
        }
        return {name: value for name, value in values.items() if value is not None}


@cache
def _keys_of(body: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in body.model_fields.items())


def described_as(shape: object) -> BeforeValidator:
    """Gives /openapi.json the shape of a field that our own code checks, with clearer errors."""
    return BeforeValidator(lambda value: value, shape)


def by_type(*bodies: type[Body]) -> PlainValidator:
    """Validates an object as the body whose `type` field has its type, or without one as the first.

    A pydantic union would add that type to the path in each error.
    """
    kinds = {kind: body for body in bodies for kind in get_args(body.model_fields["type"].annotation)}

    def validate(value: Any) -> Body:
        kind = value.get("type") if isinstance(value, dict) else None
        if kind is None:
            return bodies[0].model_validate(value)
        if not (isinstance(kind, str) and kind in kinds):
            raise ValueError(f"its type must be one of {', '.join(kinds)}, got {kind!r:.40}")
        return kinds[kind].model_validate(value)

    return PlainValidator(validate, json_schema_input_type=reduce(or_, bodies))


def with_sampling(names: Iterable[str]) -> Callable[[type[_Body]], type[_Body]]:
    """A class decorator that adds an optional field for each of these sampling parameters."""
    added: dict[str, Any] = {name: (_JSON_TYPES[name] | None, None) for name in names}
    return lambda body: create_model(body.__name__, __base__=body, __module__=body.__module__, **added)
