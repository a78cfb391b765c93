"""The keys that guard gRPC guard HTTP."""

import openai
import pytest

from tests.http.clients import CHAT, COMPLETIONS, RESPONSES, call, hub_client, openai_client, prompted, serve


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("first\nsecond\n")
    with serve(checkpoints["scripted"], "--api-key-file", keys) as server:
        yield server


BODIES = {
    **{
        path: prompted(path, "Hi")
        for path in (CHAT, COMPLETIONS, RESPONSES, "/", "/generate", "/generate_stream")
    },
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [9]},
    **dict.fromkeys(["/v1/models", "/v1/models/tgi", "/tokenizer_info", "/info"]),
}


@pytest.mark.parametrize(("path", "body"), BODIES.items(), ids=list(BODIES))
def test_every_route_of_the_api_needs_a_key(server, path, body):
    for headers in ({}, {"authorization": "Bearer third"}, {"authorization": "first"}):
        response = call(server, path, body, headers)
        assert (response.status, response.headers["www-authenticate"]) == (401, "Bearer")
        assert response.headers["x-request-id"]
    assert call(server, path, body, {"authorization": "Bearer second"}).status == 200


def test_the_key_is_checked_before_the_body_is_read(server):
    assert call(server, "/", b"{", {"content-length": "1000"}).status == 401


def test_probes_and_metrics_need_none(server):
    assert [call(server, path).status for path in ("/health", "/metrics")] == [200, 200]


def test_the_clients_send_theirs(server):
    assert hub_client(server, "first").text_generation("go 2", do_sample=False) == "สวัสดีครับ"
    with openai_client(server, "third") as client, pytest.raises(openai.AuthenticationError) as caught:
        client.models.list()
    assert caught.value.code == "invalid_api_key"


def test_keys_share_no_prefixes(server):
    def cached(key):
        with openai_client(server, key) as client:
            usage = client.completions.create(model="", prompt="A private matter. " * 2).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached(key) for key in ("first", "first", "second")] == [0, 32, 0]
