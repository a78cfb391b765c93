"""The adapter service and its key, from Python."""

import traceback
from pathlib import PurePosixPath

import pytest

import tokenwire
from tests.client.support.fake_adapters import CHAT, KEY, LIMITS, SQL
from tokenwire import Adapter, AdapterList, ReloadedModel

ADMIN_CALLS = [("load_adapter", "sql", "/srv/sql"), ("unload_adapter", "chat"), ("list_adapters",)]
KINDS = [tokenwire.Client, tokenwire.AsyncClient]


@pytest.mark.parametrize("source", ["/srv/sql", PurePosixPath("/srv/sql")])
def test_load_list_and_unload(call, server, source):
    assert call("load_adapter", "sql", source, admin_key=KEY) == Adapter(**SQL)
    listing = call("list_adapters", admin_key=KEY)
    assert listing == AdapterList(adapters=(Adapter(**CHAT), Adapter(**SQL)), **LIMITS)
    assert call("unload_adapter", "chat", admin_key=KEY) is None
    assert server.adapters.loaded == {"sql": SQL}


def test_reload(call):
    assert call("reload", PurePosixPath("/srv/v3"), admin_key=KEY) == ReloadedModel(
        model="/srv/v3", fingerprint="a-b", changed=("chat template", "dtype"), adapters=()
    )


def test_only_the_adapter_calls_carry_the_key(call, server):
    for args in [
        *ADMIN_CALLS,
        ("generate", "Hi"),
        ("stream", "Hi"),
        ("tokenize", "Hi"),
        ("info",),
        ("health",),
    ]:
        call(*args, admin_key=KEY)
    assert server.calls == [
        *[(method, f"Bearer {KEY}") for method in ("LoadAdapter", "UnloadAdapter", "ListAdapters")],
        *[(method, None) for method in ("Generate", "GenerateStream", "Tokenize", "GetModelInfo", "Check")],
    ]


@pytest.mark.parametrize("key", [None, "".join(map(chr, range(33, 127))) + " x", "x" * 4096], ids=range(3))
def test_a_missing_or_wrong_key_is_for_the_server_to_refuse(call, server, key):
    with pytest.raises(tokenwire.UnauthenticatedError, match=r"^UNAUTHENTICATED: not a right key$"):
        call("list_adapters", admin_key=key)
    assert server.calls == [("ListAdapters", key and f"Bearer {key}")]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (("load_adapter", "sql", "/home/sql"), tokenwire.PermissionDeniedError, "outside /srv"),
        (("unload_adapter", "sql"), tokenwire.NotFoundError, "no such adapter"),
        (("load_adapter", 1, "/srv/sql"), TypeError, "name must be a string, not int"),
        (("load_adapter", "sql", None), TypeError, "source must be a string, not NoneType"),
        (("unload_adapter", b"chat"), TypeError, "name must be a string, not bytes"),
    ],
)
def test_refusals(call, args, error, message):
    with pytest.raises(error, match=message):
        call(*args, admin_key=KEY)


@pytest.mark.parametrize("args", ADMIN_CALLS)
def test_a_server_without_the_service_is_explained(call, keyless_server, args):
    with pytest.raises(tokenwire.TokenwireError, match="started without --admin-key-file") as caught:
        call(*args, address=keyless_server.address, admin_key=KEY)
    assert caught.value.code == "UNIMPLEMENTED"


@pytest.mark.parametrize("args", ADMIN_CALLS)
def test_each_call_takes_a_timeout(call, server, args):
    server.resume.clear()
    with pytest.raises(tokenwire.DeadlineExceededError):
        call(*args, admin_key=KEY, timeout=0.05)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("key", "error", "message"),
    [
        (KEY.encode(), TypeError, "must be a string, not bytes"),
        ("", ValueError, "must have 1 to 4096 characters"),
        pytest.param(KEY.ljust(4097, "x"), ValueError, "must have 1 to 4096 characters", id="long"),
        *[(KEY + end, ValueError, "cannot be sent as gRPC metadata") for end in "\n\0\x7f é\ud83e"],
    ],
)
def test_a_key_that_cannot_be_sent_is_refused_and_not_shown(kind, server, key, error, message):
    with pytest.raises(error, match=f"admin_key {message}") as caught:
        kind(server.address, admin_key=key)
    assert KEY[:6] not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("kind", KINDS)
def test_a_repr_does_not_show_the_key(kind, server):
    assert KEY not in repr(kind(server.address, admin_key=KEY))
