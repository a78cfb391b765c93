"""Looking files up on a hub, here a mirror on loopback that sends plain status codes."""

import hashlib
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import hf_hub_download

from tokenwire_server.models import source


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        self.send_response({"missing.json": 404, "forbidden.json": 403}.get(name, 200))
        for header, value in {
            "ETag": f'"{hashlib.sha1(name.encode()).hexdigest()}"',
            "X-Repo-Commit": "a" * 40,
            "Content-Length": "8",
        }.items():
            self.send_header(header, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b'{"a": 1}')

    def log_message(self, *_):
        pass


@pytest.fixture
def model(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        download = partial(
            hf_hub_download,
            endpoint=f"http://127.0.0.1:{mirror.server_port}",
            cache_dir=tmp_path,
            token=False,
        )
        monkeypatch.setattr(source, "hf_hub_download", download)
        yield source.Source.find("our-team/model")
        mirror.shutdown()


def test_a_missing_file_is_no_reason_to_stop_downloading(model, caplog):
    assert (model.json("missing.json"), model.json("present.json")) == ({}, {"a": 1})
    assert not [record for record in caplog.records if record.name.startswith("tokenwire")]


def test_a_file_that_cannot_be_fetched_is_not_passed_over_in_silence(model, caplog):
    assert model.file("forbidden.json") is None
    assert "the hub answered 403 for forbidden.json" in caplog.text
