"""Reads the results of `tokenwire batch` as rows: what a result copied, with its answer beside that."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

FORMAT = "tokenwire-batch"
RUN_COLUMN = "tokenwire_batch"
JSON_SUFFIX = "_json"  # ends the name of a column whose values are JSON text
# They describe the earlier call. As a row's, `token_ids` and `prompt_logprobs` would shape the next one.
_BOOKKEEPING = {
    *(RUN_COLUMN, "line", "kept", "summary", "error", "error_code"),
    *("token_ids", "prompt_token_ids", "logprobs", "prompt_logprobs", "token_count", "truncated_tokens"),
}


def is_header(record: Any) -> bool:
    """Whether it is the line that starts a file of version 1 or 2."""
    return isinstance(record, dict) and record.get("format") == FORMAT


def is_result(record: Any) -> bool:
    """By its columns, so that results which were filtered, or saved in another format, still count."""
    if not (isinstance(record, dict) and "line" in record and ("id" in record or "id_json" in record)):
        return False
    return "error_code" in record or any(isinstance(record.get(name), dict) for name in ("summary", "error"))


def records_of(results: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    for number, each in results:
        if not is_header(each):
            yield number, _record(each) if is_result(each) else each


def _record(result: dict[str, Any]) -> dict[str, Any] | ValueError:
    try:
        own = {
            name.removesuffix(JSON_SUFFIX): _decoded(value) if name.endswith(JSON_SUFFIX) else value
            for name, value in result.items()
            if name.removesuffix(JSON_SUFFIX) not in _BOOKKEEPING
        }
        kept = {**(result.get("kept") or {})}
        kept |= {name: _decoded(text) for name, text in (result.get("kept_json") or {}).items()}
    except (AttributeError, TypeError, ValueError, RecursionError):
        return ValueError("it is a result whose kept or JSON columns were changed")
    if isinstance(result.get("error"), dict):  # versions 1 and 2 leave out a failed row's columns
        own["text"] = None
    kept.pop("id", None)
    for name in sorted(kept.keys() & own.keys()):
        other = name
        while other in kept or other in own:
            other = f"kept_{other}"
        kept[other] = kept.pop(name)
    return kept | own


def _decoded(text: str | None) -> Any:
    return None if text is None else json.loads(text)
