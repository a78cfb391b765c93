"""With no flags, neither the network, nor a web page, nor another host gets anything from the server."""

import json
from http.client import HTTPConnection

import pytest

import tokenwire
from tests.http.clients import COMPLETIONS, call, finish, serve
from tests.support.processes import BIN, run
from tests.support.server import PATIENCE, Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.reading import read_config
from tokenwire_server.config.settings import Config
from tokenwire_server.config.values import KeyFile
from tokenwire_server.serving.telemetry.record import Record
from tokenwire_server.transport.exposure import check_exposure

BODY = {"prompt": "a", "max_tokens": 1}
APP = "https://app.example"


@pytest.fixture(scope="module")
def server(fine_tunes):
    with serve(fine_tunes["lora"].folder, "--allow-origin", "HTTPS://App.example:443/") as server:
        yield server


@pytest.mark.parametrize("setting", ["listen", "http_listen"])
@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "127.example", "192.0.2.1"])
def test_listening_beyond_loopback_needs_keys_client_certificates_or_a_flag(setting, host):
    address = {setting: f"{host}:0"}
    for lacking in ({}, {"admin_key_file": KeyFile("keys", ("key",))}, {"tls_cert": "c", "tls_key": "k"}):
        with pytest.raises(StartupError, match="--api-key-file or --tls-client-ca, or --allow-anonymous"):
            check_exposure(Config("m", **address, **lacking))
    certificates = {"tls_cert": "c", "tls_key": "k", "tls_client_ca": "ca"}
    for enough in ({"api_key_file": KeyFile("keys", ("key",))}, {"allow_anonymous": True}, certificates):
        check_exposure(Config("m", **address, **enough))
    for loopback in ("127.0.0.1", "127.0.0.2", "[::1]", "LocalHost"):
        check_exposure(Config("m", **{setting: f"{loopback}:0"}))


def test_an_open_server_ends_with_one_line_before_it_listens(checkpoints):
    result = run(BIN / "tokenwire-server", "--model", checkpoints["llama"], "--listen", "0.0.0.0:0")
    [line] = result.stderr.splitlines()
    assert (result.returncode, line.startswith("tokenwire-server: whoever can reach 0.0.0.0:0")) == (1, True)


@pytest.mark.parametrize("line", ["allow_anonymous = true", f'allow_origin = ["{APP}"]'])
def test_a_config_that_came_with_the_model_cannot_open_the_server(tmp_path, line):
    (tmp_path / "tokenwire.toml").write_text(line)
    with pytest.raises(StartupError, match=f"may not set {line.split()[0]}"):
        read_config([], {"TOKENWIRE_REPOSITORY": str(tmp_path)})


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://evil.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:3000", "host": "localhost:8000"}, 403),
        ({"origin": f"{APP}.evil.example"}, 403),
        ({"host": "evil.example:8000"}, 403),
        ({"host": "localhost.evil.example"}, 403),
        ({"host": "evil.example", "origin": "http://evil.example"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "host.docker.internal:8000"}, 200),
        ({"host": "app.example"}, 200),
        ({"origin": APP}, 200),
    ],
    ids=str,
)
def test_a_foreign_origin_or_host_is_refused(server, headers, status):
    responses = [call(server, COMPLETIONS, BODY, headers), call(server, "/metrics", headers=headers)]
    assert [response.status for response in responses] == [status] * 2
    assert status == 200 or "--allow-origin" in responses[0].message
    assert responses[0].headers["access-control-allow-origin"] == (
        APP if headers == {"origin": APP} else None
    )
    assert call(server, "/health", headers=headers).status == 200


def test_an_allowed_origin_passes_its_preflight(server):
    connection = HTTPConnection(server.http_address, timeout=PATIENCE)
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    connection.request("OPTIONS", COMPLETIONS, headers={"origin": APP, **asked})
    response = finish(connection)
    assert (response.status, response.headers["access-control-allow-headers"]) == (200, "authorization")


def test_the_served_adapter_cannot_be_dropped_without_serve_base(server, fine_tunes):
    assert server.client.info().base_fingerprint == ""
    with pytest.raises(tokenwire.NotFoundError, match="--serve-base"):
        server.client.generate("a", adapter="@base")
    assert call(server, COMPLETIONS, BODY | {"model": "@base"}).status == 404
    with Server(fine_tunes["lora"].folder, "--serve-base") as other:
        reply = other.client.generate("a", adapter="@base", max_new_tokens=1)
        assert reply.summary.fingerprint == other.client.info().base_fingerprint != ""


def test_without_keys_the_prefix_cache_is_separate_for_each_host(server):
    def cached_tokens(host):
        connection = HTTPConnection(server.http_address, timeout=PATIENCE, source_address=(host, 0))
        connection.request("POST", COMPLETIONS, json.dumps({"prompt": [7] * 40, "max_tokens": 1}))
        return finish(connection).json["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [*map(cached_tokens, ["127.0.0.1", "127.0.0.2", "127.0.0.1"])] == [0, 0, 32]
    over_grpc = server.client.generate(token_ids=[8] * 40, max_new_tokens=1, cache_salt="s")
    again = server.client.score(token_ids=[8] * 40, candidates=[[9]], cache_salt="s")
    assert (over_grpc.summary.usage.cached_prompt_tokens, again.summary.cached_prompt_tokens) == (0, 32)


def test_no_salt_turns_one_ipv6_host_into_another():
    principals = [Record("m", "id", peer=f"{host}:5000").principal for host in ("fd00::1", "fd00::1:2")]
    assert len({*principals}) == 2
    assert not any(":" in tenant for tenant in principals)
