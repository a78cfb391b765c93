"""Loading from a hub that fails or is gated. The hub is a mock on loopback."""

import errno
import hashlib
import json
import os
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants, file_download
from huggingface_hub.utils import _http

from tests.support.models.fine_tunes import load
from tests.support.server import Server
from tokenwire_server.api.errors import LoadError
from tokenwire_server.config.settings import Config
from tokenwire_server.models.files.checkpoint_sources import find_sources
from tokenwire_server.models.files.head_folders import head_folders
from tokenwire_server.models.files.source import Source

MODEL = "our-team/model"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.partition("/resolve/")[2].partition("/")[2]
        hub.asked.append(name)
        path, body = hub.folder / name, b""
        status, code = hub.faults.get(name) or hub.faults.get("*") or (200, None)
        if status == 200 and path.is_file():
            body = path.read_bytes()
        elif status == 200:
            status, code = 404, "EntryNotFound" if name and not hub.is_mirror else None
        self.send_response(status)
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": hub.commit, "X-Error-Code": code}
        for header, value in (headers | {"Content-Length": len(body)}).items():
            if value is not None:
                self.send_header(header, value)
        self.end_headers()
        return body

    def do_GET(self):
        if not self.server.faults.get("*") and "/tree/" in self.path:  # transformers lists extra templates
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"[]")
        else:
            self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(checkpoints, tmp_path, monkeypatch):
    """Serves one model. `faults` gives a status and an error code for a file's name, or for "*"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.folder, hub.faults, hub.is_mirror = checkpoints["llama"], {}, False
        hub.commit, hub.asked = "a" * 40, []
        endpoint, resolve = f"http://127.0.0.1:{hub.server_port}", socket.getaddrinfo
        usual = constants.ENDPOINT
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        # transformers keeps one client for the whole process, which must get its own address back.
        address = property(lambda _: endpoint, lambda api, _: vars(api).update(endpoint=usual))
        monkeypatch.setattr(HfApi, "endpoint", address, raising=False)
        monkeypatch.setattr(
            socket,
            "getaddrinfo",
            lambda host, *rest, **more: (
                resolve(host, *rest, **more) if host == "127.0.0.1" else pytest.fail(f"{host} was asked")
            ),
        )
        # The client's pauses between retries.
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None}))
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def assert_serves(fine_tune, model):
    with Server(model, "--backend", "generate") as server:
        fine_tune.check(server.client.generate)


def test_of_a_given_base_only_the_shards_with_its_head_are_fetched(hub, tmp_path):
    tuned, hub.folder = hub.folder, shutil.copytree(hub.folder, tmp_path / "release")
    shards = {"model.norm.weight": "1.safetensors", "mtp.fc.weight": "2.safetensors"}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for shard in shards.values():
        (hub.folder / shard).write_text(shard)
    folders = dict(head_folders(find_sources(Config(model=str(tuned), base_model=MODEL)), "mtp."))
    assert [path.name for path in folders[MODEL].glob("*.safetensors")] == ["2.safetensors"]


def test_a_full_disk_is_named_with_the_file_that_did_not_fit(hub, fine_tunes, tmp_path, monkeypatch):
    whole, hub.folder = hub.folder, tmp_path / "sharded"
    shutil.copytree(whole, hub.folder, ignore=shutil.ignore_patterns("*.safetensors"))
    load(whole).save_pretrained(hub.folder, max_shard_size="200KB")
    last, get = max(hub.folder.glob("*.safetensors")).name, file_download.http_get

    def get_until_full(url, *arguments, **options):
        if url.endswith(last):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return get(url, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(file_download, "http_get", get_until_full)
        with pytest.raises(LoadError, match=f"{last} of '{MODEL}': the disk of {tmp_path}/cache is full"):
            Server(MODEL)
    assert_serves(fine_tunes["llama"], MODEL)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_404_means_absent(hub, caplog, is_mirror):
    hub.is_mirror = is_mirror
    model = Source.find(MODEL)
    assert (model.json("missing.json"), model.json("generation_config.json")["eos_token_id"]) == ({}, 1)
    assert not [record for record in caplog.records if record.name.startswith("tokenwire")]


@pytest.mark.parametrize(
    ("status", "name"),
    [
        (429, "generation_config.json"),
        (503, "adapter_config.json"),
        (403, "chat_template.jinja"),
        (500, "special_tokens_map.json"),
        (403, "model.safetensors"),
    ],
)
def test_no_other_answer_means_absent(hub, status, name):
    hub.faults[name] = status, None
    with pytest.raises(LoadError, match=f"cannot get {name} of '{MODEL}'.*the hub answered {status}"):
        Server(MODEL)


def test_the_cache_answers_for_a_file_that_it_holds_or_knows_to_be_absent(hub):
    Source.find(MODEL)
    hub.faults = {"generation_config.json": (429, None), "adapter_config.json": (503, None)}
    model = Source.find(MODEL)
    assert (model.json("adapter_config.json"), model.json("generation_config.json")["eos_token_id"]) == (
        {},
        1,
    )


def test_the_cache_answers_after_an_error_that_the_hub_client_passes_on(hub):
    Source.find(MODEL)
    hub.faults["generation_config.json"] = 404, "RevisionNotFound"  # like a proxy's, it skips the fallback
    assert Source.find(MODEL).json("generation_config.json")["eos_token_id"] == 1


def test_a_restart_asks_for_one_file_and_still_sees_a_new_commit(hub, fine_tunes, tmp_path):
    assert_serves(fine_tunes["llama"], MODEL)
    hub.asked.clear()
    assert_serves(fine_tunes["llama"], MODEL)
    assert list(filter(None, hub.asked)) == ["config.json"]
    hub.folder, hub.commit = shutil.copytree(hub.folder, tmp_path / "new"), "b" * 40
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert Source.find(MODEL).json("generation_config.json") == {"eos_token_id": 7}


def test_a_download_that_broke_off_is_not_taken_for_a_whole_copy(hub):
    hub.faults["chat_template.jinja"] = 503, None
    with pytest.raises(LoadError, match="503"):
        Server(MODEL)
    hub.faults["*"] = 503, None
    with pytest.raises(LoadError, match=r"cannot get chat_template\.jinja"):
        Server(MODEL)


def cache_without_records(tmp_path, *names):
    """Leave the cache as one that never asked for these files."""
    for name in names:
        (path,) = (tmp_path / "cache").glob(f"*/*/{'a' * 40}/{name}")
        path.unlink()


@pytest.mark.parametrize("status", [429, 503])
def test_a_failed_probe_does_not_make_uncached_files_absent(hub, tmp_path, status):
    Source.find(MODEL).file("model.safetensors")
    cache_without_records(tmp_path, "generation_config.json", "chat_template.jinja")
    hub.faults["config.json"] = status, None
    model = Source.find(MODEL)
    assert model.json("generation_config.json")["eos_token_id"] == 1
    assert model.file("chat_template.jinja")


@pytest.mark.parametrize("failing", ["*", "modules.json"])
def test_a_failing_hub_is_not_needed_for_files_that_change_no_answer(hub, fine_tunes, tmp_path, failing):
    assert_serves(fine_tunes["llama"], MODEL)
    cache_without_records(tmp_path, "modules.json", "chat_template.json")
    hub.faults[failing] = 503, None
    assert_serves(fine_tunes["llama"], MODEL)


@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja", "added_tokens.json"])
def test_a_failing_hub_is_needed_for_a_file_that_would_be_read(hub, tmp_path, name):
    Source.find(MODEL).file("model.safetensors")
    cache_without_records(tmp_path, name)
    hub.faults["*"] = 429, None
    with pytest.raises(LoadError, match=f"cannot get {name} of '{MODEL}'.*the hub answered 429"):
        Server(MODEL)


def test_a_cached_model_is_served_while_the_hub_is_gated_or_gone(hub, fine_tunes, caplog):
    hub.is_mirror = True  # so the cache has no record of what is absent
    assert_serves(fine_tunes["llama"], MODEL)
    for fault in [(401, "GatedRepo"), (403, None)]:
        hub.faults["*"] = fault
        assert_serves(fine_tunes["llama"], MODEL)
    hub.shutdown()
    hub.server_close()
    assert_serves(fine_tunes["llama"], MODEL)
    assert caplog.text.count(f"using only the cached files of '{MODEL}'") == 3


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("GatedRepo", r"^the adapter's base: .*gated.*HF_TOKEN"),
        ("RepoNotFound", r"is gone.*private.*HF_TOKEN"),
    ],
)
def test_a_base_that_needs_a_token_says_so(hub, fine_tunes, tmp_path, code, message):
    hub.faults["*"] = 401, code
    path = shutil.copytree(fine_tunes["lora"].folder, tmp_path / "lora") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": MODEL}))
    with pytest.raises(LoadError, match=message):
        Server(path.parent)


def test_a_gguf_repository_is_named(hub, tmp_path):
    hub.folder = tmp_path
    with pytest.raises(LoadError, match=r"has no config\.json on the hub; tokenwire does not read GGUF"):
        Server("our-team/model-GGUF")
