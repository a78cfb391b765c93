"""Every test here runs on the generate backend and on both runners, through a real socket."""

from contextlib import ExitStack

import pytest

from tests.support.devices import PATHS
from tests.support.reference import Reference


@pytest.fixture(scope="session", params=PATHS)
def path(request):
    return request.param


@pytest.fixture(scope="session")
def shared(checkpoints, path):
    """Servers that many tests use, by checkpoint name and flags."""
    from tests.support.server import Server  # here, so that an absent package skips tests and not the run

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
def llama(shared):
    return shared("llama")


@pytest.fixture(scope="session")
def llama_reference(checkpoints):
    return Reference(checkpoints["llama"])
