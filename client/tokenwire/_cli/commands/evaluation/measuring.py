"""Measures each model on each example: the loss on its gold reply, and whether the greedy reply equals it."""

import argparse
import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any
from unicodedata import normalize

import tokenwire
from tokenwire import InvalidRequestError
from tokenwire._cli import terminal
from tokenwire._cli.commands.evaluation.examples import Example
from tokenwire._cli.terminal.summary_notes import overridden_note
from tokenwire._many.retries import Retries

_SPARE_TOKENS = 16  # the same text can be tokenized in a longer way
_THOUGHT_END = "</think>"


class WeightsChangedError(Exception):
    """A name has come to stand for other weights during the run."""


@dataclass(frozen=True)
class Model:
    name: str
    adapter: str  # what a request asks for it by
    fingerprint: str


@dataclass(frozen=True, slots=True)
class Measure:
    loss_sum: float  # over the gold reply's tokens
    tokens: int
    reply: str | None = None  # None if nothing was generated
    matches: bool = False


class Measurer:
    """Fills `measures` for each model, and `refused` with the cause for each example that one refuses."""

    def __init__(self, args: argparse.Namespace, info: tokenwire.ModelInfo) -> None:
        self._args, self._thinks, self._end_ids = args, info.supports_thinking, info.eos_token_ids
        self._token_texts: dict[int, str] = {}
        self._client = tokenwire.AsyncClient(args.address, **args.client_settings)
        self._retries = Retries(args.wait, terminal.note)
        self.measures: dict[Model, dict[int, Measure]] = {}  # by line
        self.refused: dict[int, str] = {}

    async def run(
        self,
        models: Sequence[Model],
        examples: Sequence[Example],
        concurrency: int,
        advance: Callable[[], None],
    ) -> None:
        self.measures = {model: {} for model in models}
        pairs = product(models, examples)

        async def work() -> None:
            for model, example in pairs:
                try:
                    if example.line not in self.refused:
                        self.measures[model][example.line] = await self._measure(model, example)
                except InvalidRequestError as error:
                    self.refused[example.line] = (
                        f"{model.name}: {error.message.replace('candidates[0]', 'the reply')}"
                    )
                advance()

        async with self._client:
            workers = [asyncio.create_task(work()) for _ in range(concurrency)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)

    async def _measure(self, model: Model, example: Example) -> Measure:
        keywords: dict[str, Any] = {**example.keywords, "adapter": model.adapter}
        scored = await self._retries.call(lambda: self._client.score(candidates=[example.gold], **keywords))
        self._check(model, scored.summary.fingerprint, scored.summary.overridden)
        [score] = scored.scores
        if self._args.loss_only:
            return Measure(-score.logprob, score.token_count)
        is_chat = "messages" in keywords
        limit = None if self._thinks and is_chat else score.token_count + _SPARE_TOKENS
        keywords |= {"temperature": 0, "echo_prompt": False, "truncation": "refuse"}
        keywords |= {"max_new_tokens": self._args.max_new_tokens or limit, "separate_reasoning": is_chat}
        reply = await self._retries.call(lambda: self._client.generate(n=None, **keywords))
        self._check(model, reply.summary.fingerprint, reply.summary.overridden)
        is_cut = reply.summary.finish_reason in ("max_tokens", "context_full")
        if is_cut and limit is None:
            self._retries.note_once("a reply was cut by its limit, and counts as wrong; see --max-new-tokens")
        # An adapter may have its own end token, which is the last of a raw completion's.
        end_ids = {*self._end_ids, *(() if is_chat else score.token_ids[-1:])}.intersection(score.token_ids)
        ends = [await self._text_of(token_id) for token_id in end_ids]
        matches = not is_cut and equals(reply.message, example.gold, ends)
        return Measure(-score.logprob, score.token_count, as_text(reply.message), matches)

    async def _text_of(self, token_id: int) -> str:
        if token_id not in self._token_texts:
            found = await self._retries.call(lambda: self._client.tokenize(token_ids=[token_id]))
            self._token_texts[token_id] = found.rendered_prompt.strip()
        return self._token_texts[token_id]

    def _check(self, model: Model, fingerprint: str, overridden: Sequence[str]) -> None:
        if fingerprint != model.fingerprint:
            raise WeightsChangedError(f"the weights of {model.name} changed during the run")
        for name in overridden:
            self._retries.note_once(overridden_note([name]))


def as_text(message: str | dict[str, Any]) -> str:
    """A message's text, followed by its calls in one spelling."""
    if isinstance(message, str):
        return message.strip()
    calls = [call.get("function") or call for call in message.get("tool_calls", ())]
    return "\n".join([message.get("content", "").strip(), *map(_call_text, calls)]).strip()


def _call_text(call: dict[str, Any]) -> str:
    arguments = call.get("arguments_json") or call.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return f"{call['name']}({json.dumps(_unpadded(arguments), ensure_ascii=False, sort_keys=True)})"


def _unpadded(value: Any) -> Any:
    """Arguments without what Arrow does to them: null for other rows' keys, and 1.0 for 1 among floats."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [*map(_unpadded, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def equals(reply: dict[str, Any], gold: str | dict[str, Any], ends: Sequence[str]) -> bool:
    """Whether the answers are the same. Thinking, outer whitespace and the form of accents do not count.

    Nor does one of `ends` after the gold reply: data sets often hold the end token's text, and replies never.
    """
    ours, theirs = (
        normalize("NFC", as_text(each).rpartition(_THOUGHT_END)[2].strip()) for each in (reply, gold)
    )
    return any(ours == theirs.removesuffix(end).rstrip() for end in ("", *ends))
