import json
import logging

import pytest

from tests.support.server import wait_until
from tokenwire_server.serving import mailbox
from tokenwire_server.transport.http import server as http_server


@pytest.fixture
def logged(caplog):
    """Waits for that many lines of the request log about a method, and returns them."""
    caplog.set_level(logging.INFO, "tokenwire_server.requests")

    def lines(method, count=1):
        def found():
            return [text for text in caplog.messages if f'"method": "{method}"' in text]

        wait_until(lambda: len(found()) >= count)
        return list(map(json.loads, found()))

    return lines


@pytest.fixture
def small_buffers(monkeypatch):
    """Keeps most of an unread stream in its mailbox, however far the model runs ahead of the event loop.

    A tiny model's longest reply would otherwise fit in one merged message, or in the socket.
    """
    monkeypatch.setattr(mailbox, "MAX_MERGED_TOKENS", 1)
    monkeypatch.setattr(http_server, "UNSENT_BYTES", 2**12)
