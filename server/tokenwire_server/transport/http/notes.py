"""The `tokenwire` extension object: facts about a reply that the HTTP APIs have no field for."""

from tokenwire_server.api.reply import Summary
from tokenwire_server.transport.http.body.base import Json


def notes_on(summary: Summary, ignored_fields: list[str]) -> Json:
    return {
        "finish_reason": summary.finish_reason.name.lower(),
        "fingerprint": summary.fingerprint,
        "seed": summary.seed,
        "overridden": summary.overridden,
        "truncated_prompt_tokens": summary.usage.truncated_prompt_tokens,
        **({"ignored_fields": ignored_fields} if ignored_fields else {}),
    }


def ignored_note(ignored_fields: list[str]) -> Json:
    """The object for a reply that otherwise has none."""
    return {"tokenwire": {"ignored_fields": ignored_fields}} if ignored_fields else {}
