"""A reply that is written in pieces is what `json.dumps` would write."""

import json

from tokenwire_server.transport.http.http_call import _serialized


def test_the_pieces_join_to_the_json_of_the_whole():
    value = {"é": [float("nan"), "📦", {}, [[]]], 1: [{"n": n} for n in range(1025)], None: [*range(2049)]}
    assert _serialized(value).decode() == json.dumps(value)
