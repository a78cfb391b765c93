"""API keys, over real connections."""

import asyncio
import logging

import pytest

import tokenwire
from tests.support.processes import BIN, run
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.reading import read_config

PROMPT = "a private prompt that is longer than one block"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "api").write_text("# two teams\nfirst-secret\nsecond-secret\n")
    (folder / "admin").write_text("admin-secret\n")
    return folder


@pytest.fixture(scope="module")
def server(checkpoints, keys):
    with Server(
        checkpoints["llama"], "--api-key-file", keys / "api", "--admin-key-file", keys / "admin"
    ) as started:
        yield started


def inference_calls(client):
    return [
        lambda: client.generate(PROMPT, max_new_tokens=1),
        lambda: list(client.stream(PROMPT, max_new_tokens=1)),
        lambda: client.tokenize(PROMPT),
        client.info,
    ]


@pytest.mark.parametrize("key", [None, "wrong-secret", "first-secre", "first-secrett", "# two teams"])
def test_every_inference_call_needs_a_key_and_probes_need_none(server, key):
    with tokenwire.Client(server.address, api_key=key) as client:
        for call in inference_calls(client):
            with pytest.raises(tokenwire.UnauthenticatedError, match="needs an API key"):
                call()
        assert client.health()


def test_each_key_works_and_neither_it_nor_the_prompt_is_logged(server, caplog):
    caplog.set_level(logging.DEBUG, "tokenwire_server")
    for key in ("first-secret", "second-secret", "admin-secret"):
        with tokenwire.Client(server.address, api_key=key) as client:
            assert all(call() for call in inference_calls(client))
    with (
        tokenwire.Client(server.address, api_key="wrong-secret") as client,
        pytest.raises(tokenwire.TokenwireError),
    ):
        client.generate(PROMPT)
    assert all(f'"key": "{name}"' in caplog.text for name in ("api-1", "api-2", "admin-1"))
    assert "secret" not in caplog.text
    assert "private" not in caplog.text


def test_the_async_client_sends_its_key(server):
    async def main():
        async with tokenwire.AsyncClient(server.address, api_key="first-secret") as client:
            chunks = [chunk async for chunk in client.stream("a", max_new_tokens=1)]
            return len(chunks[-1].token_ids), (await client.info()).model_type

    assert asyncio.run(main()) == (1, "llama")


def test_an_api_key_cannot_change_adapters(server):
    with (
        tokenwire.Client(server.address, admin_key="first-secret") as client,
        pytest.raises(tokenwire.PermissionDeniedError, match="was given an API key"),
    ):
        client.list_adapters()


def test_keys_share_no_cached_prefix_whatever_their_salts(server):
    def cached(key, salt):
        with tokenwire.Client(server.address, api_key=key) as client:
            reply = client.generate(PROMPT[::-1], max_new_tokens=1, cache_salt=salt)
        return reply.summary.usage.cached_prompt_tokens

    calls = [("first-secret", ""), ("first-secret", ""), ("second-secret", ""), ("second-secret", "api-1:")]
    assert [cached(*call) for call in calls] == [0, 32, 0, 0]


def test_the_command_takes_its_key_from_a_file_or_a_variable(server, keys):
    command = [BIN / "tokenwire", "info", "--address", server.address]
    assert run(*command, "--api-key-file", keys / "api").returncode == 0
    assert run(*command, env={"TOKENWIRE_API_KEY": "second-secret"}).returncode == 0
    assert "UNAUTHENTICATED" in run(*command).stderr
    on_the_line = run(*command, "--api-key", "first-secret")
    assert (on_the_line.returncode, "secret" in on_the_line.stderr) == (2, False)


@pytest.mark.parametrize("flag", ["--api-key-file", "--api-key", "--admin-key"])
def test_a_key_given_in_place_of_its_file_is_not_repeated(flag):
    with pytest.raises(StartupError, match="a file") as caught:
        read_config(["--model", "m", flag, "first-secret"], {})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("variable", ["TOKENWIRE_API_KEY_FILE", "TOKENWIRE_TLS_CLIENT_CA"])
def test_an_empty_variable_does_not_open_the_server(variable):
    with pytest.raises(StartupError, match=f"{variable} is empty"):
        read_config(["--model", "m"], {variable: ""})
