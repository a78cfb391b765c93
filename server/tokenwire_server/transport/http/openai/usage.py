"""OpenAI's `usage` object, counted as the chunks of a call's replies arrive."""

from tokenwire_server.api.reply import Chunk
from tokenwire_server.transport.http.body.base import Json


class UsageCounter:
    """A call's tokens so far. A prompt counts once, however many replies it has."""

    def __init__(self, replies_each: int) -> None:
        self._replies_each = replies_each
        self._prompt_lengths: dict[int, int] = {}
        self._cached = self._completion = self._reasoning = 0

    def add(self, reply: int, chunk: Chunk) -> None:
        prompt, offset = divmod(reply, self._replies_each)
        self._prompt_lengths.setdefault(prompt, len(chunk.prompt_ids))
        self._completion += len(chunk.token_ids)
        if chunk.summary:
            self._reasoning += chunk.summary.usage.reasoning_tokens
            if offset == 0:
                self._cached += chunk.summary.usage.cached_prompt_tokens

    def total(self) -> Json:
        prompt = sum(self._prompt_lengths.values())
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": self._completion,
            "total_tokens": prompt + self._completion,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
        if self._reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": self._reasoning}
        return usage
