"""Converts the messages of Score, Classify and Embed."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from tokenwire.v1 import inference_pb2 as pb
from tokenwire_server.api import prefill as core
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.request import Input
from tokenwire_server.transport.grpc import messages
from tokenwire_server.transport.grpc.grpc_call import GrpcCall


def read_score(call: GrpcCall, message: pb.ScoreRequest) -> core.ScoreRequest:
    core.check_count("candidates", len(message.candidates))
    candidates = [_read_candidate(f"candidates[{n}]", each) for n, each in enumerate(message.candidates)]
    source = messages.read_input(message)
    return core.ScoreRequest(messages.read_envelope(call, message), source, candidates, message.open_ended)


def read_classify(call: GrpcCall, message: pb.ClassifyRequest) -> core.PoolRequest:
    return replace(
        _read_pooling(call, message, "stride"),
        activation=_read_choice(message, "activation"),
        candidate_labels=list(message.candidate_labels) or None,
        hypothesis_template=message.hypothesis_template or None,
        multi_label=message.multi_label or None,
        aggregation=_read_choice(message, "aggregation"),
        ignore_labels=list(message.ignore_labels.values) if message.HasField("ignore_labels") else None,
    )


def read_embed(call: GrpcCall, message: pb.EmbedRequest) -> core.PoolRequest:
    return _read_pooling(call, message, "prompt_name", "dimensions", "normalize")


def _read_pooling(
    call: GrpcCall, message: pb.ClassifyRequest | pb.EmbedRequest, *optional: str
) -> core.PoolRequest:
    values = {field.name: value for field, value in message.ListFields()}
    return core.PoolRequest(
        messages.read_envelope(call, message),
        _read_inputs(message.inputs),
        messages.read_truncation(message.truncation),
        **{name: values[name] for name in ("max_text_tokens", *optional) if name in values},
    )


def _read_choice(message: pb.ClassifyRequest, name: str) -> Any:
    """An enum field's value without its prefix and in lower case, or None if it is unspecified."""
    number, choices = getattr(message, name), getattr(pb, name.title())
    if number not in choices.values():
        raise InvalidRequestError(name, f"{number} is not a known value")
    return choices.Name(number).partition("_")[2].lower() if number else None


def _read_candidate(field: str, candidate: pb.Candidate) -> core.Candidate:
    match candidate.WhichOneof("reply"):
        case "text":
            return candidate.text
        case "message":
            return messages.read_message(f"{field}.message", candidate.message)
        case "token_ids":
            return messages.read_token_ids(candidate.token_ids)
    raise InvalidRequestError(field, "set one of text, message and token_ids")


def _read_inputs(entries: Sequence[pb.ClassifyInput | pb.EmbedInput]) -> list[Input | core.TextPair]:
    core.check_count("inputs", len(entries))
    return [_read_input(f"inputs[{index}]", entry) for index, entry in enumerate(entries)]


def _read_input(field: str, entry: pb.ClassifyInput | pb.EmbedInput) -> Input | core.TextPair:
    match entry.WhichOneof("input"), entry:
        case "text", _:
            return entry.text
        case "token_ids", _:
            return messages.read_token_ids(entry.token_ids)
        case "pair", pb.ClassifyInput(pair=pair):
            return core.TextPair(pair.first, pair.second)
        case "chat", pb.ClassifyInput(chat=chat):
            try:
                return messages.read_chat(chat)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{field}.{error.field}", error.problem) from None
    raise InvalidRequestError(field, f"set one of {', '.join(entry.DESCRIPTOR.fields_by_name)}")


def write_scores(results: core.Results[core.CandidateScore]) -> pb.ScoreResponse:
    response = pb.ScoreResponse(summary=_write_summary(results.summary))
    for each in results.items:
        response.scores.add(
            logprob=each.logprob,
            token_count=len(each.token_ids),
            probability=each.probability,
            token_ids=each.token_ids,
            token_logprobs=each.token_logprobs.tolist(),
        )
    return response


def write_classifications(results: core.Results[core.Pooled]) -> pb.ClassifyResponse:
    response = pb.ClassifyResponse(labels=results.items[0].labels, summary=_write_summary(results.summary))
    for each in results.items:
        classification = response.classifications.add(
            label=each.label,
            probabilities=each.probabilities,
            scores=each.values.tolist() if each.values.ndim == 1 else (),
            token_count=each.token_count,
            truncated_tokens=each.truncated_tokens,
        )
        for entity in each.entities:
            classification.entities.add(**entity._asdict())
    return response


def write_embeddings(results: core.Results[core.Pooled]) -> pb.EmbedResponse:
    response = pb.EmbedResponse(summary=_write_summary(results.summary))
    for each in results.items:
        response.embeddings.add(
            values=each.values.tolist(), token_count=each.token_count, truncated_tokens=each.truncated_tokens
        )
    return response


def _write_summary(summary: core.PrefillSummary) -> pb.PrefillSummary:
    return pb.PrefillSummary(**{field.name: getattr(summary, field.name) for field in fields(summary)})
