"""What failed calls raise."""

import pickle

import pytest
from google.rpc.error_details_pb2 import BadRequest, RequestInfo, RetryInfo
from grpc import StatusCode

import tokenwire
from tests.client.support.fake_server import MAX_REQUEST_BYTES

BAD_TOP_K = BadRequest(field_violations=[{"field": "sampling.top_k"}])
RETRY = RetryInfo(retry_delay={"seconds": 1, "nanos": 500_000_000})
REQUEST_INFO = RequestInfo(request_id="r1")


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize(
    ("code", "details", "error_type", "attributes"),
    [
        ("INVALID_ARGUMENT", [BAD_TOP_K], tokenwire.InvalidRequestError, {"field": "sampling.top_k"}),
        ("INVALID_ARGUMENT", [], tokenwire.InvalidRequestError, {"field": None}),
        (
            "RESOURCE_EXHAUSTED",
            [REQUEST_INFO, RETRY],
            tokenwire.OverloadedError,
            {"retry_delay": 1.5, "request_id": "r1"},
        ),
        ("RESOURCE_EXHAUSTED", [RetryInfo()], tokenwire.OverloadedError, {"retry_delay": 0}),
        ("NOT_FOUND", [REQUEST_INFO], tokenwire.NotFoundError, {"request_id": "r1"}),
        ("UNAUTHENTICATED", [], tokenwire.UnauthenticatedError, {}),
        ("PERMISSION_DENIED", [], tokenwire.PermissionDeniedError, {}),
        ("UNAVAILABLE", [], tokenwire.UnavailableError, {}),
        ("INTERNAL", [REQUEST_INFO], tokenwire.InternalError, {"request_id": "r1"}),
        ("UNIMPLEMENTED", [], tokenwire.TokenwireError, {}),
    ],
)
def test_a_status_becomes_an_error(call, server, method, code, details, error_type, attributes):
    server.fail_with(StatusCode[code], "no ☃", *details)
    with pytest.raises(tokenwire.TokenwireError) as caught:
        call(method, "Hi")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert type(error) is error_type
        assert vars(error) == {"code": code, "message": "no ☃", "request_id": None} | attributes


def test_the_text_names_the_request_once():
    assert str(tokenwire.InternalError("INTERNAL", "failed")) == "INTERNAL: failed"
    assert str(tokenwire.InternalError("INTERNAL", "failed", "r1")) == "INTERNAL: failed (request r1)"
    assert str(tokenwire.InternalError("INTERNAL", "r1 failed", "r1")) == "INTERNAL: r1 failed"


def test_an_oversized_message_is_not_overload(call):
    with pytest.raises(tokenwire.InvalidRequestError, match="larger than max") as caught:
        call("tokenize", "x" * (MAX_REQUEST_BYTES + 1))
    assert (caught.value.code, caught.value.field) == ("RESOURCE_EXHAUSTED", None)


def test_no_server(call, dead_address):
    with pytest.raises(tokenwire.UnavailableError, match=dead_address):
        call("health", address=dead_address)


def test_an_unknown_health_service(call):
    with pytest.raises(tokenwire.NotFoundError) as caught:
        call("health", "typo")
    assert caught.value.code == "NOT_FOUND"
