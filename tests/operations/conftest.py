import json
import logging

import pytest

from tests.support.server import wait_until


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
