"""What a caller and the log are told."""

from unittest import mock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

import tokenwire
from tests.http.clients import CHAT, HELLO, call, serve
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_server.serving.prepare.generate import RequestPreparer
from tokenwire_server.serving.telemetry.metrics import Metrics


@pytest.fixture(scope="module")
def server(checkpoints):
    with serve(checkpoints["llama"]) as started:
        yield started


def test_an_error_that_quotes_much_still_fits_in_a_status(server):
    # By default a client refuses a status over 8 KiB only at times.
    with grpc.insecure_channel(server.address, [("grpc.absolute_max_metadata_size", 8192)]) as channel:
        request = pb.GenerateRequest(prompt="a", regex="😀" * 600 + "(")
        generate = channel.unary_unary("/tokenwire.v1.InferenceService/Generate")
        refused = generate.future(request.SerializeToString())
        assert (refused.code(), refused.details()[:6]) == (grpc.StatusCode.INVALID_ARGUMENT, "regex:")
        assert "😀...😀" in refused.details()


@pytest.mark.skipif(not hasattr(health_pb2, "HealthListRequest"), reason="needs a newer grpcio")
def test_health_lists_its_services(server):
    statuses = health_pb2_grpc.HealthStub(server.channel).List(health_pb2.HealthListRequest()).statuses
    assert {name: each.status for name, each in statuses.items()} == dict.fromkeys(
        ["", "tokenwire.v1.InferenceService", "liveness"], health_pb2.HealthCheckResponse.SERVING
    )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO, "private": 1}),
        (CHAT, {"messages": [HELLO[0] | {"private": 1}]}),
        (f"{CHAT}?private=1", {"messages": HELLO}),
    ],
)
def test_an_unknown_key_is_named_to_its_caller_and_not_in_the_log(server, logged, caplog, path, body):
    assert "private: is not supported" in call(server, path, body).message
    assert logged(f"POST {CHAT}")[0]["invalid_field"] == "(unsupported)"
    assert "private" not in caplog.text


def test_an_error_does_not_repeat_a_long_number(server):
    message = call(server, CHAT, {"messages": HELLO, "top_k": int("9" * 400)}).message
    assert message == f"top_k: must be from 0 to 2147483647, got {'9' * 18}...{'9' * 18}"


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_answers_under_both_of_its_names(server, version):
    name = f"grpc.reflection.{version}.ServerReflection"
    requests = [
        ServerReflectionRequest(list_services=""),
        ServerReflectionRequest(file_containing_symbol=name),
    ]
    ask = server.channel.stream_stream(
        f"/{name}/ServerReflectionInfo",
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )
    listed, described = ask(iter(requests))
    assert {name, "tokenwire.v1.InferenceService"} < {
        each.name for each in listed.list_services_response.service
    }
    assert (
        f"grpc.reflection.{version}.ServerReflectionRequest".encode()
        in described.file_descriptor_response.file_descriptor_proto[0]
    )


class Panic(BaseException):
    """As a Rust library raises."""


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(RequestPreparer, "prepare", Panic), (Metrics, "note_chunk", RuntimeError)],
    ids=["engine process", "front end"],
)
def test_a_fault_on_either_side_of_the_link_fails_its_call_alone(server, caplog, owner, name, error):
    with mock.patch.object(owner, name, side_effect=error), pytest.raises(tokenwire.InternalError):
        server.client.generate("a", request_id="unlucky")
    assert "request 'unlucky' failed" in caplog.text
    assert server.client.generate("a", max_new_tokens=1).token_ids
