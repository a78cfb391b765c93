"""Every test here runs on the generate backend and on both runners, through a real socket."""

from contextlib import ExitStack

import pytest

from tests.support.devices import PATHS, TINY
from tests.support.models.reference import Reference
from tests.support.server import Server


@pytest.fixture(scope="session", params=PATHS)
def path(request):
    return request.param


@pytest.fixture(scope="session")
def shared(checkpoints, path):
    """Servers that many tests use, by checkpoint name and flags."""
    servers = {}
    with ExitStack() as stack:

        def server(name, *flags):
            if (name, flags) not in servers:
                servers[name, flags] = stack.enter_context(Server(checkpoints[name], *PATHS[path], *flags))
            return servers[name, flags]

        yield server


@pytest.fixture
def scripted(shared):
    return shared("scripted")


@pytest.fixture
def tiny(shared):
    return shared(TINY)


@pytest.fixture(scope="session")
def tiny_reference(checkpoints):
    return Reference(checkpoints[TINY])
