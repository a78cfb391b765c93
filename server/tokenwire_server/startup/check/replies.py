"""--check for whole replies: the server's tokens against those of the model's own `generate`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tokenwire_server.api.request import Envelope, Input, Options, RawRequest
from tokenwire_server.config.settings import Config
from tokenwire_server.decoding.sampler_io import SETTINGS
from tokenwire_server.engine.blocking_job import BlockingJob
from tokenwire_server.hf.metadata import ModelMetadata
from tokenwire_server.hf.reference import reference_reply
from tokenwire_server.models.files.generation_settings import SHARED_NAMES, in_effect
from tokenwire_server.serving.adapter_registry import Deployment

_MOST_TOKENS = 256  # a model that never ends a reply would otherwise fill its context


@dataclass(frozen=True)
class WholeReply:
    prompt_ids: Sequence[int]
    token_ids: list[int]
    room: int


def comparable_tables(config: Config) -> dict[str, Any]:
    """The values of [defaults] and [fixed] that `generate` has too."""
    tables = {**config.defaults.sampling, **config.fixed.sampling}
    return {name: value for name, value in tables.items() if name in SHARED_NAMES}


def ask_whole(deployment: Deployment, adapter: str, prompt: Input) -> WholeReply:
    """The reply under the model's defaults, but greedy: the two sides have different random numbers."""
    prepare, sampling = deployment.adapter_registry.preparer(adapter).prepare, {"temperature": 0}
    if (
        prepare(RawRequest(Envelope("check"), prompt, Options(sampling)), lambda _: None).tokens_left
        > _MOST_TOKENS
    ):
        sampling["max_new_tokens"] = _MOST_TOKENS
    submitted = BlockingJob(
        deployment.backend, partial(prepare, RawRequest(Envelope("check"), prompt, Options(sampling)))
    )
    request = submitted.job.request
    return WholeReply(request.prompt_ids, submitted.reply().token_ids, request.room)


class _TieBreaker:
    """A logits processor that gives the server's token the tie, where the best is within rounding of it."""

    def __init__(self, token_ids: Sequence[int], tolerance: float) -> None:
        self._token_ids, self._tolerance = iter(token_ids), tolerance
        self.ties = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        ours, best = next(self._token_ids, None), int(scores[0].argmax())
        if ours is not None and ours != best and scores[0, best] - scores[0, ours] <= self._tolerance:
            self.ties += 1
            scores[0, ours] = scores[0, best] + 1
        return scores


def compare_replies(
    model: Any, metadata: ModelMetadata, config: Config, replies: Sequence[WholeReply], tolerance: float
) -> tuple[str, bool]:
    settings, ties = _settings(metadata, comparable_tables(config)), 0
    for number, reply in enumerate(replies, 1):
        breaker = _TieBreaker(reply.token_ids, tolerance)
        expected = _generate(model, metadata, settings, reply, breaker)
        ties += breaker.ties
        if expected != reply.token_ids:
            same = 0
            while expected[same : same + 1] == reply.token_ids[same : same + 1]:
                same += 1
            ours, theirs = (metadata.tokenizer.decode(ids[same:][:8]) for ids in (reply.token_ids, expected))
            difference = f"after {same} tokens the server has {ours!r} and generate {theirs!r}"
            return f"to prompt {number}, {difference}", False
    tokens = sum(len(reply.token_ids) for reply in replies)
    figure = f"{len(replies)} of {len(replies)} equal generate's, in {tokens} tokens"
    return figure + (f", of which {ties} are ties within rounding" if ties else ""), True


def _settings(metadata: ModelMetadata, tables: Mapping[str, Any]) -> dict[str, Any]:
    """The folder's own settings, and not the server's reading of them."""
    sampled = {"num_beams": 1} if tables.get("temperature") else {}
    settings = {**in_effect(metadata.generation.settings), **sampled, **tables, "do_sample": False}
    end_ids = sorted(metadata.generation.end_ids)
    settings |= {"eos_token_id": end_ids or None, "pad_token_id": min(end_ids, default=None)}
    return {name: value for name, value in settings.items() if name not in SETTINGS}


def _generate(
    model: Any, metadata: ModelMetadata, settings: Mapping[str, Any], reply: WholeReply, breaker: _TieBreaker
) -> list[int]:
    start = len(reply.prompt_ids) if metadata.decoder_start_id is None else 1
    stated = settings.get("max_new_tokens") or settings.get("max_length", torch.inf) - start
    if stated > (most := min(_MOST_TOKENS, reply.room)):
        settings = {**settings, "max_new_tokens": most, "max_length": None}
    processors = [breaker] if settings.get("num_beams", 1) == 1 else []
    return reference_reply(model, metadata.tokenizer, reply.prompt_ids, settings, processors)[start:]
