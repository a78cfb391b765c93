"""What responses become."""

import dataclasses

import pytest
from grpc_health.v1.health_pb2 import HealthCheckResponse

import tokenwire
from tests.client.support import every_option
from tests.client.support.fake_server import last_chunk
from tokenwire import Chunk, FinishReason, TokenLogprob, TopLogprob
from tokenwire.v1 import adapters_pb2
from tokenwire.v1 import inference_pb2 as pb

SUMMARY = tokenwire.Summary(
    finish_reason=FinishReason.EOS,
    matched_stop="",
    usage=tokenwire.Usage(
        prompt_tokens=5, completion_tokens=3, cached_prompt_tokens=4, truncated_prompt_tokens=0
    ),
    seed=7,
    request_id="r1",
    timings=tokenwire.Timings(queue_seconds=0.125, first_token_seconds=0.25, total_seconds=0.75),
    overridden=(),
)
NO_LOGPROBS = {"logprobs": (), "prompt_logprobs": ()}


def test_generate(call):
    reply = call("generate", "Hi")
    assert reply == tokenwire.Reply(text="Hello 🦙", token_ids=(10, 11, 2), summary=SUMMARY, **NO_LOGPROBS)
    with pytest.raises(dataclasses.FrozenInstanceError):
        reply.text = ""


def test_stream(call):
    assert call("stream", "Hi") == [
        Chunk(text="Hello", token_ids=(10,), summary=None, **NO_LOGPROBS),
        Chunk(text=" 🦙", token_ids=(11,), summary=None, **NO_LOGPROBS),
        Chunk(text="", token_ids=(2,), summary=SUMMARY, **NO_LOGPROBS),
    ]


def test_tool_calls(call, server):
    assert call("generate", "Hi").message == {"role": "assistant", "content": "Hello 🦙"}
    server.chunks[1].tool_calls.add(**every_option.CALL)
    made = tokenwire.ToolCall(**every_option.CALL)
    assert [chunk.tool_calls for chunk in call("stream", "Hi")] == [(), (made,), ()]
    reply = call("generate", "Hi")
    assert reply.tool_calls == (made,)
    assert made.arguments == {"größe": 3}
    assert reply.message == {"role": "assistant", "content": "Hello 🦙", "tool_calls": [every_option.CALL]}


def test_a_missing_logprob_is_none_and_zero_is_zero(client, server):
    top = {"token_id": 9, "logprob": -1.5, "token_bytes": b"\xf0\x9f"}
    server.chunks[0].prompt_logprobs.add(token_id=1, token_bytes=b"<s>")
    server.chunks[0].logprobs.add(token_id=10, logprob=0, token_bytes=b"Hello", top_logprobs=[top])
    reply = client.generate("Hi")
    assert reply.prompt_logprobs == (
        TokenLogprob(token_id=1, logprob=None, token_bytes=b"<s>", top_logprobs=()),
    )
    assert reply.logprobs == (
        TokenLogprob(token_id=10, logprob=0.0, token_bytes=b"Hello", top_logprobs=(TopLogprob(**top),)),
    )


def test_finish_reasons_with_one_from_a_newer_server(client, server):
    known = pb.FinishReason.items()[1:]
    server.chunks = [last_chunk(finish_reason=number) for number in [*dict(known).values(), 99]]
    expected = [name.removeprefix("FINISH_REASON_").lower() for name, _ in known]
    assert [chunk.summary.finish_reason for chunk in client.stream("Hi")] == [*expected, "unknown"]


def test_overridden_fields(call, server):
    server.chunks[-1].summary.overridden.extend(["sampling.top_k", "truncation"])
    assert call("generate", "Hi").summary.overridden == ("sampling.top_k", "truncation")


def test_a_reply_may_pass_the_default_size_limit(call, server):
    server.chunks = [last_chunk("x" * 5_000_000)]
    assert len(call("generate", "Hi").text) == 5_000_000


def test_tokenize(call):
    assert call("tokenize", "Hi") == tokenwire.Tokenization(
        token_ids=(1, 20), rendered_prompt="<s>Hi", token_bytes=(b"<s>", b"Hi")
    )


def test_info(call, server):
    sampling = every_option.SAMPLING | {"seed": None, "top_k": 0}
    server.info = pb.GetModelInfoResponse(
        model="tiny", eos_token_ids=[2, 3], default_sampling=sampling, limits={"max_queued": 64}
    )
    info = call("info")
    assert (info.model, info.eos_token_ids, info.has_chat_template) == ("tiny", (2, 3), False)
    assert info.default_sampling == tokenwire.SamplingParams(**sampling)
    assert (info.limits.max_queued, info.limits.max_prompt_logprobs) == (64, 0)


def test_info_of_a_deployment(call, server):
    output = every_option.OUTPUT | {"echo_prompt": None}
    server.info = pb.GetModelInfoResponse(
        base_model="org/base",
        quantization="nf4",
        adapters=["a", "b"],
        default_output=output,
        fixed=["truncation"],
    )
    info = call("info")
    assert (info.base_model, info.quantization) == ("org/base", "nf4")
    assert (info.adapters, info.fixed) == (("a", "b"), ("truncation",))
    assert info.default_output == tokenwire.OutputOptions(**output)


@pytest.mark.parametrize(
    ("number", "name"),
    [
        (pb.TRUNCATION_REFUSE, "refuse"),
        (pb.TRUNCATION_KEEP_START, "keep_start"),
        (pb.TRUNCATION_KEEP_END, "keep_end"),
        (pb.TRUNCATION_UNSPECIFIED, None),
        (99, None),
    ],
)
def test_the_default_truncation_is_a_value_of_the_keyword(client, server, number, name):
    server.info.default_truncation = number
    assert client.info().default_truncation == name


def test_health(call, server):
    server.health.set("", HealthCheckResponse.NOT_SERVING)
    server.health.set("liveness", HealthCheckResponse.SERVING)
    assert call("health") is False
    assert call("health", "liveness") is True


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (tokenwire.Reply, pb.GenerateResponse),
        (Chunk, pb.GenerateStreamResponse),
        (TokenLogprob, pb.TokenLogprob),
        (TopLogprob, pb.TopLogprob),
        (tokenwire.ToolCall, pb.ToolCall),
        (tokenwire.Summary, pb.Summary),
        (tokenwire.Usage, pb.Usage),
        (tokenwire.Timings, pb.Timings),
        (tokenwire.Tokenization, pb.TokenizeResponse),
        (tokenwire.ModelInfo, pb.GetModelInfoResponse),
        (tokenwire.SamplingParams, pb.SamplingParams),
        (tokenwire.Limits, pb.Limits),
        (tokenwire.OutputOptions, pb.OutputOptions),
        (tokenwire.Scores, pb.ScoreResponse),
        (tokenwire.CandidateScore, pb.CandidateScore),
        (tokenwire.Classifications, pb.ClassifyResponse),
        (tokenwire.Classification, pb.Classification),
        (tokenwire.Embeddings, pb.EmbedResponse),
        (tokenwire.Embedding, pb.Embedding),
        (tokenwire.PrefillSummary, pb.PrefillSummary),
        (tokenwire.Adapter, adapters_pb2.Adapter),
        (tokenwire.AdapterList, adapters_pb2.ListAdaptersResponse),
    ],
)
def test_results_have_the_fields_of_the_contract(result, message):
    assert {field.name for field in dataclasses.fields(result)} == set(message.DESCRIPTOR.fields_by_name)
