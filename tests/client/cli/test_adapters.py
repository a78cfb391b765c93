"""`tokenwire adapters`, and where it finds its key."""

import json

import pytest

from tests.client.support.fake_adapters import CHAT, KEY, LIMITS, RELOADED, SQL
from tokenwire._cli.flags.common import client_settings
from tokenwire._cli.parser import build_parser


@pytest.fixture(autouse=True)
def key_in_the_environment(monkeypatch):
    monkeypatch.setenv("TOKENWIRE_ADMIN_KEY", KEY)


@pytest.fixture
def key_file(tmp_path):
    return tmp_path / "keys"


def key_for(*args):
    return client_settings(build_parser().parse_args(map(str, args))).get("admin_key")


def test_load_list_and_unload(cli, server):
    assert cli("adapters", "load", "sql", "/srv/sql") == (
        0,
        "NAME  VERSION  RANK  SIZE     SOURCE\nsql   2        8     1.5 MiB  /srv/sql\n",
        "",
    )
    assert cli("adapters") == (
        0,
        "NAME  VERSION  RANK  SIZE      SOURCE\n"
        "chat  1        16    12.0 MiB  org/chat\n"
        "sql   2        8     1.5 MiB   /srv/sql\n"
        "2 of 4 adapters, each at most 1024.0 MiB\n",
        "",
    )
    assert cli("adapters", "unload", "chat") == (0, "unloaded chat\n", "")
    assert server.adapters.loaded == {"sql": SQL}


def test_reload(cli):
    text = "serving: /srv/v2\nfingerprint: a-b\nalso changed: chat template, dtype\n"
    assert cli("reload", "/srv/v2") == (0, text, "")
    assert json.loads(cli("reload", "/srv/v2", "--json")[1]) == RELOADED


def test_an_empty_list(cli, server):
    server.adapters.loaded.clear()
    assert cli("adapters", "list")[1].splitlines()[1:] == ["0 of 4 adapters, each at most 1024.0 MiB"]


@pytest.mark.parametrize(
    ("args", "result"),
    [
        (["list"], {"adapters": [CHAT], **LIMITS}),
        (["load", "sql", "/srv/sql"], SQL),
        (["unload", "chat"], {"unloaded": "chat"}),
    ],
)
def test_json(cli, args, result):
    assert json.loads(cli("adapters", *args, "--json")[1]) == result


@pytest.mark.parametrize("action", [[], ["list"], ["load", "a", "b"], ["unload", "a"]])
def test_flags_go_before_or_after_the_action(key_file, action):
    flags = ["--address", "127.0.0.1:1", "--timeout", "2", "--json", "--admin-key-file", str(key_file)]
    for argv in ([*flags, *action], [*action, *flags]):
        args = build_parser().parse_args(["adapters", *argv])
        assert (args.address, args.timeout, args.json, args.admin_key_file) == (
            "127.0.0.1:1",
            2,
            True,
            key_file,
        )


def test_the_file_wins_over_the_variable(cli, server, key_file):
    key_file.write_text("wrong\n")
    result = cli("adapters", "--admin-key-file", key_file)
    assert result == (1, "", "tokenwire: UNAUTHENTICATED: not a right key\n")
    assert server.calls == [("ListAdapters", "Bearer wrong")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "latin-1"])
@pytest.mark.parametrize("text", ["first", "# Zoë's\r\n\r\n \t\r\n  # old\r\n first \r\nsecond\r\n"])
def test_the_first_key_of_a_file(key_file, encoding, text):
    key_file.write_bytes(text.encode(encoding))
    assert key_for("adapters", "--admin-key-file", key_file) == "first"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no key"),
        (b"# none yet\n\n", "holds no key"),
        (KEY.encode() + b"\xff\n", "the key in --admin-key-file cannot be sent"),
    ],
)
def test_a_bad_file_does_not_fall_back_on_the_variable(key_file, data, message):
    key_file.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        key_for("adapters", "--admin-key-file", key_file)


def test_the_variable_is_trimmed_and_only_adapters_reads_it(monkeypatch):
    monkeypatch.setenv("TOKENWIRE_ADMIN_KEY", f" {KEY}\r")
    assert (key_for("adapters"), key_for("info")) == (KEY, None)


@pytest.mark.parametrize(
    ("args", "variable", "message"),
    [
        ([], "", "an admin key is needed: give --admin-key-file FILE, or set TOKENWIRE_ADMIN_KEY"),
        ([], f"{KEY}é", "TOKENWIRE_ADMIN_KEY cannot be sent"),
        (["--admin-key", KEY], KEY, "other users can see a command line"),
        (["list", f"--admin-key={KEY}"], KEY, "other users can see a command line"),
        (["--admin-key-file", KEY], KEY, "cannot read --admin-key-file: No such file or directory"),
        (["load", "sql"], KEY, "required: SOURCE (see `tokenwire adapters load --help`)"),
    ],
)
def test_bad_usage_is_one_line_without_the_key(cli, server, args, variable, message):
    status, stdout, stderr = cli("adapters", *args, env={"TOKENWIRE_ADMIN_KEY": variable})
    assert (status, stdout, stderr.count("\n"), server.calls) == (2, "", 1, [])
    assert message in stderr
    assert KEY[:6] not in stderr


def test_a_server_without_the_service(cli, keyless_server):
    status, stdout, stderr = cli("adapters", "--address", keyless_server.address, "list")
    assert (status, stdout) == (1, "")
    assert stderr.startswith("tokenwire: UNIMPLEMENTED: the server was started without --admin-key-file")
