"""TLS and mutual TLS, over real connections."""

import asyncio
import ssl

import pytest
import trustme

import tokenwire
from tests.support.metrics import fetch
from tests.support.processes import BIN, run
from tests.support.server import Server
from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.reading import read_config
from tokenwire_server.transport.tls import Certificates

PORTS = ["--health-listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]


class Authority:
    """A CA, with a certificate for loopback that serves either end."""

    def __init__(self, folder, host="127.0.0.1"):
        folder.mkdir()
        self.ca, self.cert, self.key = folder / "ca.pem", folder / "cert.pem", folder / "key.pem"
        authority = trustme.CA()
        issued = authority.issue_cert(host)
        authority.cert_pem.write_to_path(self.ca)
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)
        self.flags = ["--tls-cert", self.cert, "--tls-key", self.key]
        self.identity = {"tls_cert": self.cert, "tls_key": self.key}


@pytest.fixture
def authority(tmp_path):
    return lambda name, **options: Authority(tmp_path / name, **options)


def over_grpc(server, **tls):
    with tokenwire.Client(server.address, **tls) as client:
        try:
            return len(client.generate("a", max_new_tokens=2, ignore_eos=True).token_ids) == 2
        except tokenwire.UnavailableError:
            return False


def over_http(server, tls_ca=None, tls_cert=None, tls_key=None):
    context = tls_ca and ssl.create_default_context(cafile=tls_ca)
    if tls_cert:
        context.load_cert_chain(tls_cert, tls_key)
    try:
        return fetch(server.http_address, "/health", context) == "SERVING\n"
    except OSError:
        return False


def gets_through(server, **tls):
    (outcome,) = {over_grpc(server, **tls), over_http(server, **tls)}
    return outcome


def test_only_a_caller_that_trusts_the_server_gets_through(checkpoints, authority):
    ours, other = authority("ours"), authority("other")
    with Server(checkpoints["llama"], *ours.flags, *PORTS) as server:
        assert gets_through(server, tls_ca=ours.ca)
        assert not gets_through(server, tls_ca=other.ca)
        assert not gets_through(server)
        assert not over_grpc(server, tls=True)

        async def model_type():
            async with tokenwire.AsyncClient(f"{server.address},{server.address}", tls_ca=ours.ca) as client:
                return (await client.info()).model_type

        assert asyncio.run(model_type()) == "llama"


def test_a_certificate_for_another_name_is_refused(checkpoints, authority):
    ours = authority("ours", host="elsewhere.example")
    with Server(checkpoints["llama"], *ours.flags, *PORTS) as server:
        assert not gets_through(server, tls_ca=ours.ca)


def test_mutual_tls_leaves_only_the_health_port_open(checkpoints, authority):
    ours, callers, strangers = map(authority, ("ours", "callers", "strangers"))
    with Server(checkpoints["llama"], *ours.flags, "--tls-client-ca", callers.ca, *PORTS) as server:
        assert gets_through(server, tls_ca=ours.ca, **callers.identity)
        assert not gets_through(server, tls_ca=ours.ca, **strangers.identity)
        assert not gets_through(server, tls_ca=ours.ca)
        command = [BIN / "tokenwire", "info", "--address", server.address, "--tls-ca", ours.ca]
        assert run(*command, *callers.flags).returncode == 0

        with tokenwire.Client(server.health_address) as probe:
            assert [probe.health(), probe.health("liveness")] == [True, True]
            with pytest.raises(tokenwire.TokenwireError, match="UNIMPLEMENTED"):
                probe.generate("a")


def test_rotated_files_are_picked_up_once_they_fit_together(checkpoints, authority, caplog):
    live, new = authority("live"), authority("new")
    old_ca, old_cert, old_key = (path.with_suffix(".old") for path in (live.ca, live.cert, live.key))
    for path in (live.ca, live.cert, live.key):
        path.with_suffix(".old").write_bytes(path.read_bytes())
    before = {"tls_ca": old_ca, "tls_cert": old_cert, "tls_key": old_key}
    with Server(checkpoints["llama"], *live.flags, "--tls-client-ca", live.ca, *PORTS, **before) as server:
        assert server.client.health()
        live.cert.write_bytes(new.cert.read_bytes())
        assert gets_through(server, **before)
        assert caplog.text.count("keeping the old TLS certificates") == 1

        live.key.write_bytes(new.key.read_bytes())
        live.ca.write_bytes(new.ca.read_bytes())
        assert gets_through(server, tls_ca=new.ca, **new.identity)
        assert not gets_through(server, tls_ca=old_ca, **new.identity)
        assert not gets_through(server, **before | {"tls_ca": new.ca})
        assert server.client.health()  # an open connection lives on


def test_files_that_cannot_work_are_named_at_start_up(authority):
    ours, other = authority("ours"), authority("other")
    faults = {
        "its own key": ["--tls-cert", ours.cert, "--tls-key", other.key],
        "cannot read --tls-key": ["--tls-cert", ours.cert, "--tls-key", ours.key.with_name("absent")],
        "--tls-client-ca must hold": [*ours.flags, "--tls-client-ca", ours.key],
        "need each other": ["--tls-cert", ours.cert],
        "needs --tls-cert": ["--tls-client-ca", ours.ca],
        "must name a file": [*ours.flags, "--tls-client-ca", ""],
    }
    for cause, flags in faults.items():
        with pytest.raises(StartupError, match=cause):
            Certificates(read_config(["--model", "m", *map(str, flags)], {}))
    for cause, options in {
        "must be PEM": {"tls_cert": ours.cert, "tls_key": other.key},
        "need each other": {"tls_key": ours.key},
        "tls is False": {"tls": False, "tls_ca": ours.ca},
    }.items():
        with pytest.raises(ValueError, match=cause):
            tokenwire.Client(**options)
