"""`generate(n=...)`."""

import pytest
from grpc import StatusCode

import tokenwire
from tests.client.support.fake_server import FakeServer, last_chunk


def test_reply_i_has_seed_plus_i_which_wraps(call, server, monkeypatch):
    def tell_seed(request, _):
        yield last_chunk(str(request.sampling.seed))

    monkeypatch.setattr(server, "GenerateStream", tell_seed)
    replies = call("generate", "Hi", n=3, seed=2**63 - 2)
    assert [int(reply.text) for reply in replies] == [2**63 - 2, 2**63 - 1, -(2**63)]


def test_n_always_gives_a_list_and_invents_no_seed(call, server):
    alone = call("generate", "Hi", n=None)
    assert call("generate", "Hi", n=1) == [alone]
    assert call("generate", "Hi", n=2) == [alone, alone]
    assert not any(request.HasField("sampling") for request in server.requests)


def test_an_error_cancels_the_other_replies(call, server, monkeypatch):
    def fail_the_second(request, context):
        if request.sampling.seed == 1:
            server.is_hanging()
            context.abort(StatusCode.INTERNAL, "broken")
        return FakeServer.GenerateStream(server, request, context)

    server.hang()
    server.info.limits.max_queued = 1
    monkeypatch.setattr(server, "GenerateStream", fail_the_second)
    with pytest.raises(tokenwire.InternalError, match="broken"):
        call("generate", "Hi", n=2, seed=0)
    assert server.saw_cancel()


@pytest.mark.parametrize(("n", "message"), [(0, "from 1 to 1024"), (1025, "not 1025"), (True, "an integer")])
def test_a_bad_n_sends_nothing(call, server, n, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call("generate", "Hi", n=n)
    assert server.requests == []
