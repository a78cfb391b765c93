"""Keeps a server without keys from serving the network by accident."""

import logging
from ipaddress import ip_address

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config

log = logging.getLogger(__name__)


def is_loopback(address: str) -> bool:
    """Whether only this machine can reach HOST:PORT."""
    host = address.rpartition(":")[0].strip("[]").lower()
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_exposure(config: Config) -> None:
    for address in filter(None, [config.listen, config.http_listen]):
        if is_loopback(address):
            continue
        if config.rollouts:
            raise StartupError(
                f"--rollouts takes no key, so it listens on loopback alone, and not on {address}"
            )
        if not (config.api_key_file or config.tls_client_ca or config.allow_anonymous):
            raise StartupError(
                f"whoever can reach {address} could use the model; give --api-key-file or --tls-client-ca, "
                "or --allow-anonymous if something else keeps strangers out"
            )
        if not config.tls_cert:
            log.warning("prompts and keys reach %s in plaintext; see --tls-cert", address)
