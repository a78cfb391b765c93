"""The keys that guard gRPC guard HTTP."""

import openai
import pytest

from tests.http.clients import call, hub_client, openai_client, serve


@pytest.fixture(scope="module")
def server(checkpoints, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("first\nsecond\n")
    with serve(checkpoints["scripted"], "--api-key-file", keys) as server:
        yield server


def test_probes_and_metrics_need_none(server):
    assert [call(server, path).status for path in ("/health", "/metrics", "/openapi.json")] == [200] * 3


def test_the_description_names_both_headers(server):
    assert call(server, "/openapi.json").json["security"] == [{"bearer": []}, {"x-api-key": []}]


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
