"""A caller that stops reading takes no place, and only so much memory."""

import grpc
import pytest

from tests.support.server import SMALL_WINDOW, Server, wait_until
from tokenwire.v1 import inference_pb2 as pb
from tokenwire.v1 import inference_pb2_grpc
from tokenwire_server.serving import admission

LARGE = pb.GenerateRequest(
    prompt="a", sampling={"max_new_tokens": 250, "ignore_eos": True}, output={"top_logprobs": 20}
)


@pytest.mark.usefixtures("small_buffers")
def test_stalled_readers_hold_up_nobody_and_the_oldest_is_dropped_in_the_end(checkpoints, monkeypatch):
    monkeypatch.setattr(admission, "LEAST_UNREAD", 2)
    with (
        Server(checkpoints["llama"], "--max-running", 1, "--max-queued", 0) as server,
        grpc.insecure_channel(server.address, SMALL_WINDOW) as channel,
    ):
        places = server._app._service._admission
        stalled = []
        for count in (1, 2, 3):
            stalled.append(inference_pb2_grpc.InferenceServiceStub(channel).GenerateStream(LARGE))
            wait_until(lambda n=count: server.open_calls == n and not places.unfinished)
        assert (
            server.client.generate("a", max_new_tokens=3, ignore_eos=True).summary.usage.completion_tokens
            == 3
        )

        with pytest.raises(grpc.RpcError, match="left unread") as caught:
            list(stalled[0])
        assert caught.value.code() == grpc.StatusCode.ABORTED
        assert [sum(len(message.token_ids) for message in call) for call in stalled[1:]] == [250, 250]
        server.settle()
