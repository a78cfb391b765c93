"""Makes a run's results a table: each line has the same columns, and each column one type.

`datasets` takes a column's type from the start of a file, and fails on a later value that does not fit it.
So an error is never null, and what may be null or empty for long, or changes its type, is JSON text.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from tokenwire._cli.commands.batch.tasks import Result
from tokenwire._cli.rows.results_input import JSON_SUFFIX
from tokenwire._cli.terminal.json_output import json_text

# `datasets` reads 10 MB for the types, which hold this many results unless they are very long.
_TYPED_RESULTS = 100
_MOSTLY_EMPTY = ("tool_calls", "entities")


class Table:
    def __init__(
        self, copies: Sequence[Result], samples: int, answer_columns: Sequence[str], sparse: Iterable[str]
    ) -> None:
        """`copies` is what each row gives its results, and `sparse` the columns that few rows fill."""
        head = max(1, _TYPED_RESULTS // samples)
        first = copies[0]
        self._answer_columns = answer_columns
        own = [name for name in ("id", "held_out") if name in first]
        self.irregular = [name for name in own if not _is_regular([each[name] for each in copies], head)]
        self.irregular_kept = [
            name
            for name in first.get("kept", ())
            if not _is_regular([each["kept"][name] for each in copies], head)
        ]
        self._as_text = {*self.irregular, *_MOSTLY_EMPTY, *sparse}

    def line(self, copied: Result, answer: Result) -> Result:
        line: Result = {}
        columns: Result = {name: answer.get(name) for name in self._answer_columns}
        for name, value in (copied | columns).items():
            if name in self._as_text:
                line[name + JSON_SUFFIX] = json_text(value)
            elif name == "kept" and self.irregular_kept:
                if regular := {key: item for key, item in value.items() if key not in self.irregular_kept}:
                    line[name] = regular
                line[name + JSON_SUFFIX] = {key: json_text(value[key]) for key in self.irregular_kept}
            elif name == "summary" and value:
                line[name] = value | {"overridden": ",".join(value["overridden"])}
            else:
                line[name] = value
        error = answer.get("error", {})
        return line | {"error": error.get("message", ""), "error_code": error.get("code", "")}


def _is_regular(values: Sequence[Any], head: int) -> bool:
    """Whether the values have one type, all of which the first `head` of them show."""
    try:
        shown = reduce(_widened, values[:head], None)
        return bool(reduce(_widened, values[head:], shown) == shown)
    except (TypeError, RecursionError):
        return False


def _widened(kind: Any, value: Any) -> Any:
    """The type that holds both `kind` and `value`. Raises TypeError if there is none.

    A type is None while only nulls are seen, a scalar's class, a list of one type or a mapping of types.
    """
    own = type(value)
    if own is int and not -(2**63) <= value < 2**63:
        raise TypeError
    if value is None or own is kind:
        return kind
    if own is list and isinstance(kind, list | None):
        return [reduce(_widened, value, kind and kind[0])]
    if own is dict and value and isinstance(kind, Mapping | None):
        known = kind or {}
        return {**known, **{name: _widened(known.get(name), item) for name, item in value.items()}}
    if kind is None and own is not dict:
        return own
    if own in (int, float) and kind in (int, float):
        return float
    raise TypeError
