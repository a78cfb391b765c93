"""Builds the requests of `score`, `classify` and `embed`, and reads their responses."""

from collections.abc import Mapping
from typing import Any, get_args

from tokenwire._options import (
    CHAT_OPTIONS,
    ActivationName,
    AggregationName,
    ClassifyOptions,
    EmbedOptions,
    ScoreOptions,
    TemplateOptions,
)
from tokenwire._prefill_results import (
    CandidateScore,
    Classification,
    Classifications,
    Embedding,
    Embeddings,
    Entity,
    PrefillSummary,
    Scores,
)
from tokenwire._wire.chats import as_message, set_chat_option
from tokenwire._wire.requests import TRUNCATIONS, check_keywords, input_field, set_scalar
from tokenwire._wire.responses import to_dataclass
from tokenwire._wire.values import as_choice, as_int32, as_list, as_text
from tokenwire.v1 import inference_pb2 as pb

_CHOICES: dict[str, Mapping[str, Any]] = {
    "truncation": TRUNCATIONS,
    "activation": {name: f"ACTIVATION_{name.upper()}" for name in get_args(ActivationName)},
    "aggregation": {name: f"AGGREGATION_{name.upper()}" for name in get_args(AggregationName)},
}


def score_request(
    prompt: object, messages: object, token_ids: object, candidates: object, options: Mapping[str, object]
) -> pb.ScoreRequest:
    check_keywords(options, ScoreOptions.__annotations__)
    request = pb.ScoreRequest(
        **input_field(prompt, messages, token_ids),
        candidates=as_list("candidates", candidates, _as_candidate),
    )
    for name, value in options.items():
        if value is not None:
            (set_chat_option if name in CHAT_OPTIONS else set_scalar)(request, name, value)
    return request


def classify_request(inputs: object, options: Mapping[str, object]) -> pb.ClassifyRequest:
    check_keywords(options, ClassifyOptions.__annotations__, ["inputs"])
    request = pb.ClassifyRequest(inputs=as_list("inputs", _listed(inputs), _as_classify_input))
    _set_options(request, options)
    return request


def embed_request(inputs: object, options: Mapping[str, object]) -> pb.EmbedRequest:
    check_keywords(options, EmbedOptions.__annotations__, ["inputs"])
    request = pb.EmbedRequest(inputs=as_list("inputs", _listed(inputs), _as_embed_input))
    _set_options(request, options)
    return request


def _listed(inputs: object) -> object:
    return [inputs] if isinstance(inputs, str) else inputs


def _set_options(request: pb.ClassifyRequest | pb.EmbedRequest, options: Mapping[str, object]) -> None:
    for name, value in options.items():
        match name, request:
            case _ if value is None:
                pass
            case _ if name in _CHOICES:
                setattr(request, name, as_choice(name, value, _CHOICES[name]))
            case "candidate_labels", pb.ClassifyRequest(candidate_labels=labels):
                labels.extend(as_list(name, value, as_text))
                if not labels:  # the server could not tell that from none, and would use the model's own
                    raise ValueError("candidate_labels is empty, and at least 1 is needed")
            case "ignore_labels", pb.ClassifyRequest(ignore_labels=ignored):
                ignored.CopyFrom(pb.Labels(values=as_list(name, value, as_text)))
            case _:
                set_scalar(request, name, value)


def _as_token_ids(name: str, value: object) -> pb.TokenIds:
    return pb.TokenIds(ids=as_list(name, value, as_int32))


def _as_candidate(name: str, value: object) -> pb.Candidate:
    if isinstance(value, str):
        return pb.Candidate(text=as_text(name, value))
    if isinstance(value, Mapping):
        return pb.Candidate(message=as_message(name, value))
    return pb.Candidate(token_ids=_as_token_ids(name, value))


def _as_classify_input(name: str, value: object) -> pb.ClassifyInput:
    match value:
        case str():
            return pb.ClassifyInput(text=as_text(name, value))
        case [str(), *_]:
            if len(texts := as_list(name, value, as_text)) != 2:
                raise ValueError(f"{name} has {len(texts)} texts, and a pair has 2")
            return pb.ClassifyInput(pair=pb.TextPair(first=texts[0], second=texts[1]))
        case [Mapping(), *_]:
            return pb.ClassifyInput(chat=pb.Chat(messages=as_list(name, value, as_message)))
        case {"messages": messages, **options}:
            check_keywords([*map(str, options)], ["tools", *TemplateOptions.__annotations__], ["messages"])
            entry = pb.ClassifyInput(chat=pb.Chat(messages=as_list(f"{name}.messages", messages, as_message)))
            for option, setting in options.items():
                if setting is not None:
                    set_chat_option(entry, str(option), setting)
            return entry
        case Mapping():
            raise ValueError(f"{name} has no 'messages'; a chat is one input, so pass [messages]")
    return pb.ClassifyInput(token_ids=_as_token_ids(name, value))


def _as_embed_input(name: str, value: object) -> pb.EmbedInput:
    if isinstance(value, str):
        return pb.EmbedInput(text=as_text(name, value))
    return pb.EmbedInput(token_ids=_as_token_ids(name, value))


def to_scores(response: pb.ScoreResponse) -> Scores:
    scores = (
        to_dataclass(
            CandidateScore, each, token_ids=tuple(each.token_ids), token_logprobs=tuple(each.token_logprobs)
        )
        for each in response.scores
    )
    return Scores(scores=tuple(scores), summary=_to_summary(response.summary))


def to_classifications(response: pb.ClassifyResponse) -> Classifications:
    results = (
        to_dataclass(
            Classification,
            each,
            probabilities=tuple(each.probabilities),
            scores=tuple(each.scores),
            entities=tuple(to_dataclass(Entity, entity) for entity in each.entities),
        )
        for each in response.classifications
    )
    summary = _to_summary(response.summary)
    return Classifications(classifications=tuple(results), labels=tuple(response.labels), summary=summary)


def to_embeddings(response: pb.EmbedResponse) -> Embeddings:
    results = (to_dataclass(Embedding, each, values=tuple(each.values)) for each in response.embeddings)
    return Embeddings(embeddings=tuple(results), summary=_to_summary(response.summary))


def _to_summary(summary: pb.PrefillSummary) -> PrefillSummary:
    return to_dataclass(PrefillSummary, summary, overridden=tuple(summary.overridden))
