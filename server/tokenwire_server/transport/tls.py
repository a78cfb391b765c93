"""The server's certificates, read again whenever their files change."""

import logging
import ssl
import threading
from dataclasses import dataclass
from pathlib import Path

import grpc

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Loaded:
    for_grpc: grpc.ServerCertificateConfiguration
    for_http: ssl.SSLContext


def _refuse_passphrase() -> str:
    raise ValueError("--tls-key is encrypted, and there is nobody to ask for its passphrase")


class Certificates:
    """TLS credentials for both ports, reloaded on each new connection if the files changed and are valid."""

    def __init__(self, config: Config) -> None:
        flags = {
            "--tls-cert": config.tls_cert,
            "--tls-key": config.tls_key,
            "--tls-client-ca": config.tls_client_ca,
        }
        self._paths = {flag: Path(name).expanduser() for flag, name in flags.items() if name}
        self._mutual = bool(config.tls_client_ca)
        self._changing = threading.Lock()
        self._last_warning = ""
        try:
            self._contents = self._read()
            self._loaded = self._load(self._contents)
        except ValueError as error:
            raise StartupError(str(error)) from None

    def grpc_credentials(self) -> grpc.ServerCredentials:
        in_use = self._loaded

        def fetch() -> grpc.ServerCertificateConfiguration | None:
            nonlocal in_use
            before, in_use = in_use, self._current()
            return None if in_use is before else in_use.for_grpc

        return grpc.dynamic_ssl_server_credentials(in_use.for_grpc, fetch, self._mutual)  # type: ignore[arg-type]

    def http_context(self) -> ssl.SSLContext:
        def switch(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = self._current().for_http

        context = self._loaded.for_http
        context.sni_callback = switch  # called in every handshake, with or without a name
        return context

    def _current(self) -> _Loaded:
        with self._changing:
            try:
                # Compare the contents: Kubernetes swaps a symlink, and a copy may keep the old mtime.
                if (contents := self._read()) != self._contents:
                    self._loaded, self._contents = self._load(contents), contents
                    log.info("loaded the new TLS certificates")
                self._last_warning = ""
            except ValueError as error:
                if str(error) != self._last_warning:
                    self._last_warning = str(error)
                    log.warning("keeping the old TLS certificates: %s", error)
            return self._loaded

    def _read(self) -> dict[str, bytes]:
        contents = {}
        for flag, path in self._paths.items():
            try:
                contents[flag] = path.read_bytes()
            except (OSError, ValueError) as error:
                # Leave the path out of the error, in case it is the key itself.
                raise ValueError(f"cannot read {flag}: {getattr(error, 'strerror', error)}") from None
        return contents

    def _load(self, contents: dict[str, bytes]) -> _Loaded:
        """Validate the files with OpenSSL and load them. gRPC would accept anything, then fail handshakes."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self._paths["--tls-cert"], self._paths["--tls-key"], _refuse_passphrase)
        except OSError:
            raise ValueError("--tls-cert and --tls-key must be a PEM certificate and its own key") from None
        if self._mutual:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self._paths["--tls-client-ca"])
            except OSError:
                raise ValueError("--tls-client-ca must hold PEM certificates") from None
        if self._read() != contents:
            raise ValueError("the TLS files changed while they were read")
        pair = (contents["--tls-key"], contents["--tls-cert"])
        return _Loaded(
            grpc.ssl_server_certificate_configuration([pair], contents.get("--tls-client-ca")), context
        )
