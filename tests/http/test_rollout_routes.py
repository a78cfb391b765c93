"""--rollouts: what its routes do without a key, and what they refuse."""

import shutil

import pytest

from tests.http.clients import CHAT, COMPLETIONS, HELLO, call, finish, send, serve
from tests.support.server import wait_until
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.reading import read_config
from tokenwire_server.config.settings import Config
from tokenwire_server.transport.exposure import check_exposure

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
LONG = {"prompt": "Hello", "max_tokens": 12, "ignore_eos": True, "temperature": 2, "seed": 1}


@pytest.fixture(scope="module")
def folder(fine_tunes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollouts")
    for name in ("lora", "dora"):
        shutil.copytree(fine_tunes[name].folder, folder / "run" / name)
    shutil.copytree(fine_tunes["lora"].folder, folder / "outside")
    (folder / "run" / "link").symlink_to(folder / "outside")
    (folder / "key").write_text("an-admin-key-of-some-length")
    return folder


@pytest.fixture(scope="module")
def server(checkpoints, folder):
    flags = ["--rollouts", folder / "run", "--adapter", f"own={folder}/outside", "--model-name", "tiny"]
    admin = ["--admin-key-file", folder / "key", "--adapter-root", folder]
    with serve(checkpoints["llama"], *flags, *admin, "--speculation", "off") as server:
        yield server


def text_of(server, **body):
    return call(server, COMPLETIONS, LONG | body).json["choices"][0]["text"]


def test_an_adapter_is_loaded_replaced_and_unloaded(server, folder):
    body = {"lora_name": "policy", "lora_path": str(folder / "run" / "lora")}
    assert call(server, LOAD, body).status == 200
    assert text_of(server, model="policy") == text_of(server, model="own") != text_of(server)
    assert "lora_name: is already loaded" in call(server, LOAD, body).message
    assert call(server, LOAD, body | {"lora_path": "dora", "load_inplace": True}).status == 200
    assert text_of(server, model="policy") != text_of(server, model="own")
    assert [call(server, UNLOAD, {"lora_name": "policy"}).status for _ in range(2)] == [200, 404]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (LOAD, {"lora_path": "../outside"}, 403, "outside the places that --rollouts allows"),
        (LOAD, {"lora_path": "link"}, 403, "outside the places that --rollouts allows"),
        (LOAD, {"lora_path": "someone/adapter"}, 400, "lora_path: 'someone/adapter' is not a folder"),
        (LOAD, {"lora_path": "lora", "lora_name": "a b"}, 400, "lora_name: must be 1 to 128"),
        (LOAD, {"lora_path": "lora", "lora_name": "tiny"}, 400, "is a name of the served model"),
        (LOAD, {"lora_path": "lora", "lora_name": "own", "load_inplace": True}, 403, "not from the folder"),
        (UNLOAD, {"lora_name": "own"}, 403, "not from the folder"),
        ("/pause?mode=abort", {}, 400, "mode: must be keep"),
        ("/pause?clear_cache=true", {}, 400, "clear_cache: must be false"),
        ("/resume?mode=keep", {}, 400, "mode: is not supported in the URL"),
    ],
)
def test_refusals_change_nothing(server, path, body, status, message):
    response = call(server, path, {"lora_name": "new"} | body)
    assert (response.status, message in response.message) == (status, True), response.message
    assert server.client.info().adapters == ("own",)


@pytest.mark.parametrize("headers", [{"origin": "https://page.example"}, {"host": "page.example"}])
@pytest.mark.parametrize("path", ["/pause", LOAD, "/server_info"])
def test_a_web_page_cannot_call_them(server, path, headers):
    assert call(server, path, None if path == "/server_info" else {}, headers).status == 403


def test_a_pause_keeps_running_requests_and_holds_new_ones(server):
    expected = text_of(server)
    with server.steps(hold_at=3) as steps:
        running = send(server, COMPLETIONS, LONG)
        steps.wait_until_held()
        assert call(server, "/pause?mode=keep&clear_cache=false", b"").status == 200
        late = send(server, COMPLETIONS, LONG)
        wait_until(lambda: steps.submitted == 2)
        steps.released.set()
        wait_until(lambda: not server.backend.stalled_seconds)
        assert (steps.count, server.backend.stats.running, call(server, "/health").status) == (3, 1, 200)
        assert call(server, "/resume", b"").status == 200
        assert [finish(each).json["choices"][0]["text"] for each in (running, late)] == [expected] * 2


def test_a_paused_server_drains(checkpoints, tmp_path):
    with serve(checkpoints["llama"], "--rollouts", tmp_path / "not made yet") as server:
        call(server, "/pause", b"")
        waiting = send(server, COMPLETIONS, LONG)
        wait_until(lambda: server.open_calls)
        server.begin_stop()
        assert finish(waiting).status == 200


def test_logprobs_are_processed_by_default_and_may_name_ids(server):
    body = LONG | {"top_k": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
    [choice] = call(server, COMPLETIONS, body | {"logprobs": 8}).json["choices"]
    assert choice["logprobs"]["top_logprobs"] == [{f"token_id:{i}": 0} for i in choice["token_ids"]]
    chat = {**body, "prompt": None, "messages": HELLO, "logprobs": True, "processed_logprobs": False}
    [choice] = call(server, CHAT, chat).json["choices"]
    first = choice["logprobs"]["content"][0]
    assert (first["token"], first["logprob"] < 0) == (f"token_id:{choice['token_ids'][0]}", True)


def test_cache_salt_keeps_prefixes_apart(server):
    def cached_tokens(salt):
        usage = call(server, COMPLETIONS, {"prompt": [5] * 17, "max_tokens": 1, "cache_salt": salt}).json[
            "usage"
        ]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [*map(cached_tokens, ["v1", "v1", "v2"])] == [0, 16, 0]


def test_the_routes_need_the_flag(llama):
    assert [call(llama, path, {}).status for path in ("/pause", LOAD, UNLOAD)] == [404] * 3


@pytest.mark.parametrize("setting", ["listen", "http_listen"])
def test_it_listens_on_loopback_alone_and_without_api_keys(setting):
    settings = {"rollouts": "run", "http_listen": "127.0.0.1:0"}
    with pytest.raises(StartupError, match="loopback alone"):
        check_exposure(Config("m", allow_anonymous=True, **settings | {setting: "0.0.0.0:0"}))
    with pytest.raises(StartupError, match="cannot go with --api-key-file"):
        Config("m", api_key_file=["key"], **settings)


def test_flags_beat_its_defaults():
    flags = ["--model=m", "--rollouts=run", "--http-listen=127.0.0.1:0"]
    assert read_config(flags, {}).max_queued > 512  # TRL's max_concurrent_rollouts
    assert read_config([*flags, "--max-queued=3"], {}).max_queued == 3
