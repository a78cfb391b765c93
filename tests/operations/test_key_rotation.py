"""Key files that change while the server runs."""

import os

import pytest

import tokenwire
from tests.support.server import Server, wait_until
from tokenwire_server.api.errors import UnauthenticatedError
from tokenwire_server.config.reading import read_config
from tokenwire_server.transport.keys import Keys

PROMPT = "a private prompt that is longer than one block"
KNOWN = ("first-secret", "second-secret", "third-secret", "second-sec", "t", "admin-secret", "")
AT_START = {"first-secret": "api-1", "second-secret": "api-2", "admin-secret": "admin-1"}


@pytest.fixture
def api(tmp_path):
    (tmp_path / "api").write_text("first-secret\nsecond-secret\n")
    return tmp_path / "api"


@pytest.fixture
def keys(api):
    (admin := api.with_name("admin")).write_text("admin-secret\n")
    return Keys(read_config(["--model", "m", f"--api-key-file={api}", f"--admin-key-file={admin}"], {}))


def accepted(keys, polls=2):
    for _ in range(polls):
        keys.refresh()
    names = {}
    for key in KNOWN:
        try:
            names[key] = keys.inference_key_name({"authorization": f"Bearer {key}"})
        except UnauthenticatedError:
            continue
    return names


def test_a_swapped_symlink_revokes_a_key_and_its_successor_gets_none_of_its_cache(checkpoints, tmp_path):
    """As Kubernetes mounts a Secret, whose value often has no final newline."""
    for folder, key in (("v1", "first-secret"), ("v2", "third-secret")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "keys").write_text(key)
    (tmp_path / "..data").symlink_to("v1")
    (tmp_path / "keys").symlink_to("..data/keys")

    def cached_tokens(key):
        with tokenwire.Client(server.address, api_key=key) as client:
            try:
                return client.generate(PROMPT, max_new_tokens=1).summary.usage.cached_prompt_tokens
            except tokenwire.UnauthenticatedError:
                return None

    with Server(checkpoints["llama"], "--api-key-file", tmp_path / "keys") as server:
        assert [cached_tokens(key) for key in ("first-secret", "first-secret", "third-secret")] == [
            0,
            32,
            None,
        ]
        (tmp_path / "next").symlink_to("v2")
        (tmp_path / "next").replace(tmp_path / "..data")
        wait_until(lambda: cached_tokens("first-secret") is None)
        assert cached_tokens("third-secret") == 0


def test_a_change_applies_once_it_has_settled_and_keys_keep_their_names(keys, api):
    api.write_text("third-secret\nsecond-secret")
    assert accepted(keys, polls=1) == AT_START
    assert accepted(keys, polls=1) == {
        "second-secret": "api-2",
        "third-secret": "api-3",
        "admin-secret": "admin-1",
    }


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "can be read"),
        (b"", "empty"),
        (b"# nobody\n", "one key a line"),
        (b"third secret\n", "one key a line"),
        (b"third-secret\n\0\0", "UTF-8"),
        (b"first-secret\nsecond-sec", "half written"),
        (b"first-secret\nt", "half written"),
        (b"admin-secret\n", "shares a key"),
    ],
)
def test_a_broken_file_keeps_the_old_keys_and_is_logged_once(keys, api, caplog, contents, cause):
    api.unlink() if contents is None else api.write_bytes(contents)
    assert accepted(keys, polls=4) == AT_START
    (warning,) = caplog.messages
    assert warning.startswith("keeping the old keys: --api-key-file")
    assert cause in warning
    assert "secret" not in warning
    api.write_text("third-secret\n")
    assert set(accepted(keys)) == {"third-secret", "admin-secret"}


def test_a_broken_admin_file_does_not_keep_an_api_key_alive(keys, api):
    api.with_name("admin").write_text("")
    api.write_text("second-secret\n")
    assert set(accepted(keys)) == {"second-secret", "admin-secret"}


def test_a_pipe_is_read_once(caplog):
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "w") as pipe:
        pipe.write("first-secret\n")
        pipe.close()
        keys = Keys(read_config(["--model", "m", f"--api-key-file=/dev/fd/{reading}"], {}))
        assert accepted(keys) == {"first-secret": "api-1"}
    assert not caplog.messages
