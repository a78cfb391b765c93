"""Reads the records of a Parquet file, as the values that JSON would give. Bytes stay bytes."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

_Convert = Callable[[Any], Any]
_ROWS_AT_ONCE = 1024
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def parquet_records(data: bytes, max_bytes: int) -> Iterator[dict[str, Any]]:
    try:  # an extra, since it is several times the size of the client
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ValueError("Parquet needs pyarrow; run `pip install pyarrow`") from None
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        names = file.schema_arrow.names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the column {repeated[0]!r} appears twice")
        size = 0
        for batch in file.iter_batches(_ROWS_AT_ONCE):
            if (size := size + batch.nbytes) > max_bytes:
                raise ValueError(f"it unpacks to more than {max_bytes:,} bytes; split it")
            yield from table_records(batch)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"it is not a whole Parquet file ({error})") from None


def table_records(table: Any) -> Iterator[dict[str, Any]]:
    names = [name for name in table.column_names if not _PANDAS_INDEX.fullmatch(name)]
    for values in zip(*(_values(table[name]) for name in names), strict=True):
        yield dict(zip(names, values, strict=True))


def _values(column: Any) -> list[Any]:
    convert = _converter(column.type)
    values: list[Any] = column.to_pylist()
    return [*map(convert, values)] if convert else values


def _converter(kind: Any) -> _Convert | None:
    """What makes a value of an Arrow type plain, or None if it already is."""
    convert = _converter_of_present(kind)
    return convert and (lambda value: None if value is None else convert(value))


def _converter_of_present(kind: Any) -> _Convert | None:
    from pyarrow import types

    if getattr(kind, "extension_name", "") == "arrow.json":  # how `datasets` saves values of mixed types
        return json.loads
    if types.is_struct(kind):
        # Every value has the members of all the others, as nulls: a tool would get other tools' parameters.
        members = {member.name: convert for member in kind if (convert := _converter(member.type))}
        return lambda value: {
            name: members[name](item) if name in members else item
            for name, item in value.items()
            if item is not None
        }
    if types.is_map(kind):
        of_item = _converter(kind.item_type)
        return lambda pairs: {str(key): of_item(item) if of_item else item for key, item in pairs}
    if types.is_dictionary(kind):
        return _converter(kind.value_type)
    if types.is_nested(kind):
        of_each = _converter(kind.value_type)
        return of_each and (lambda items: [*map(of_each, items)])
    if types.is_floating(kind):
        return lambda number: number if number == number else None  # NaN is how pandas says null
    if (
        types.is_temporal(kind)
        or types.is_decimal(kind)
        or getattr(kind, "extension_name", "") == "arrow.uuid"
    ):
        return str
    return None
