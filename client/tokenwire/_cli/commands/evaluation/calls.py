"""Calls one model, with retries, and checks that each answer came from its weights."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import tokenwire
from tokenwire._cli.commands.evaluation.models import Model
from tokenwire._cli.terminal.summary_notes import overridden_note
from tokenwire._many.retries import Retries

_Result = TypeVar("_Result", tokenwire.Scores, tokenwire.Classifications, tokenwire.Reply)


class ModelError(Exception):
    """A model cannot be measured, though others may be."""


class Calls:
    def __init__(self, client: tokenwire.AsyncClient, model: Model, note: Callable[[str], None]) -> None:
        self.model, self.note, self._client = model, note, client
        self._retries = Retries(model.args.wait, note)
        self._token_texts: dict[int, str] = {}

    async def score(self, **keywords: Any) -> tokenwire.Scores:
        return await self._checked(lambda: self._client.score(adapter=self.model.adapter, **keywords))

    async def generate(self, **keywords: Any) -> tokenwire.Reply:
        keywords["adapter"] = self.model.adapter
        return await self._checked(lambda: self._client.generate(n=None, **keywords))

    async def classify(self, *inputs: Any) -> tokenwire.Classifications:
        keywords = {"adapter": self.model.adapter, "truncation": self.model.args.truncation}
        result = await self._checked(lambda: self._client.classify(inputs, **keywords))
        if any(each.truncated_tokens for each in result.classifications):
            self.note("some inputs were truncated to fit the context")
        return result

    async def text_of(self, token_id: int) -> str:
        if token_id not in self._token_texts:
            found = await self._retries.call(
                lambda: self._client.tokenize(token_ids=[token_id], adapter=self.model.adapter)
            )
            self._token_texts[token_id] = found.rendered_prompt.strip()
        return self._token_texts[token_id]

    async def _checked(self, call: Callable[[], Awaitable[_Result]]) -> _Result:
        result = await self._retries.call(call)
        if result.summary.fingerprint != self.model.fingerprint:
            raise ModelError("its weights changed during the run")
        for name in result.summary.overridden:
            self.note(overridden_note([name]))
        return result
