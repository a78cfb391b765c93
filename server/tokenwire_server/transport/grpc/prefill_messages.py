"""Converts the messages of Score, Classify and Embed."""

from collections.abc import Sequence
from dataclasses import fields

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
    truncation = messages.read_truncation(message.truncation)
    return core.PoolRequest(messages.read_envelope(call, message), _read_inputs(message.inputs), truncation)


def read_embed(call: GrpcCall, message: pb.EmbedRequest) -> core.PoolRequest:
    return core.PoolRequest(
        messages.read_envelope(call, message),
        _read_inputs(message.inputs),
        messages.read_truncation(message.truncation),
        message.prompt_name if message.HasField("prompt_name") else None,
        message.dimensions if message.HasField("dimensions") else None,
    )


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
        response.classifications.add(
            label=each.label,
            probabilities=each.probabilities,
            scores=each.values.tolist(),
            token_count=each.token_count,
            truncated_tokens=each.truncated_tokens,
        )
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
