"""--max-connections: its default, which keeps all ports together within the limit on open files."""

import resource
from contextlib import suppress

from tokenwire_server.api.errors import StartupError
from tokenwire_server.config.settings import Config

_USUAL_CONNECTIONS = 4096
_OTHER_FILES = 128  # weights, certificates and the pipes of sandboxes
_FEWEST_CONNECTIONS = 2


def connection_limit(config: Config) -> int:
    """The most connections on each port. This raises the process's soft limit on files, if it needs to."""
    ports = 1 + bool(config.http_listen) + bool(config.health_listen)
    wanted = config.max_connections or _USUAL_CONNECTIONS
    files = _allow_files(ports * wanted + _OTHER_FILES)
    allowed = min(wanted, (files - _OTHER_FILES) // ports)
    if allowed < (needed := config.max_connections or _FEWEST_CONNECTIONS):
        raise StartupError(
            f"{needed} connections on each port need {ports * needed + _OTHER_FILES} open files, "
            f"and the limit is {files}; raise `ulimit -n` or lower --max-connections"
        )
    return allowed


def _allow_files(wanted: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(ValueError, OSError):  # macOS allows less than its hard limit says
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
