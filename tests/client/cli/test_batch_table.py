"""The results of `tokenwire batch` as a table, in `datasets` and pandas."""

import json

import pytest
from grpc import StatusCode

from tests.client.support.fake_server import FakeServer, abort, last_chunk
from tokenwire._cli.rows.input import read_batch
from tokenwire._cli.rows.row import Columns

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
PLAIN = {"id": 1, "messages": [USER, REPLY], "label": 1, "note": None, "tags": [], "meta": {"a": 1}}
# Each has what no earlier row had.
LATE = [
    PLAIN | {"adapter": "gone"},
    PLAIN | {"messages": None, "meta": None},
    PLAIN | {"top_logprobs": 1},
    PLAIN | {"id": "x", "label": 0.5, "note": "n", "tags": ["t"], "meta": {"b": 2**70}},
    PLAIN | {"messages": [USER, REPLY | {"reasoning": "Hm"}]},
]
ROWS = [PLAIN | {"source": "web"}] * 100 + LATE


class VariedServer(FakeServer):
    def GenerateStream(self, request, context):
        if request.adapter:
            abort(context, StatusCode.NOT_FOUND, "no such adapter")
        chunk = last_chunk("007")
        if request.output.top_logprobs:
            chunk.logprobs.add(token_id=2, logprob=float("-inf"), token_bytes=b"a")
            chunk.tool_calls.add(id="1", name="f", arguments_json="{}")
            chunk.summary.overridden.append("top_k")
        yield chunk


@pytest.fixture
def server():
    fake = VariedServer()
    yield fake
    fake.stop()


def test_results_load_whatever_comes_late_and_lose_nothing(cli, tmp_path):
    import datasets
    import pandas

    out = tmp_path / "out.jsonl"
    stderr = cli("batch", "-", "-o", out, "--keep", "*", "--hold-out", piped=json.dumps(ROWS).encode())[2]
    assert "id_json, held_out_json, kept_json.messages, kept_json.label" in stderr
    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert {tuple(line) for line in lines[1:]} == {tuple(lines[0])[1:]}

    # A small chunk stands for a file of many times 10 MB: the types come from a few results.
    table = datasets.Dataset.from_json(str(out), cache_dir=tmp_path, chunksize=2000)
    assert table.to_list() == [{"tokenwire_batch": None} | line for line in lines]
    frame = pandas.read_json(out, lines=True, dtype=False)
    assert frame.error_code[frame.error != ""].tolist() == ["NOT_FOUND", "BAD_ROW"]
    assert (len(frame), {*frame.text.dropna()}, frame.line.dtype) == (105, {"007"}, "int64")

    table.to_parquet(tmp_path / "out.parquet")
    for path in (out, tmp_path / "out.parquet"):
        again = read_batch(str(path), None, None, Columns()).rows
        assert [
            {name: row.saved[name] for name in given} for row, given in zip(again, ROWS, strict=True)
        ] == ROWS
