"""What a caller should know of a reply, and neither API has a place for."""

from tokenwire_server.api.reply import Summary
from tokenwire_server.transport.http.bodies import Json


def notes_on(summary: Summary) -> Json:
    return {
        "finish_reason": summary.finish_reason.name.lower(),
        "seed": summary.seed,
        "overridden": summary.overridden,
        "truncated_prompt_tokens": summary.usage.truncated_prompt_tokens,
    }
