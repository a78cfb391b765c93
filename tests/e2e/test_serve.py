"""`tokenwire.serve` and `--model`, which start the real server."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

import tokenwire
from tests.client.support.pseudo_terminal import on_terminal
from tests.support.processes import run
from tests.support.server import wait_until

# A notebook: `serve` runs on a thread that ends, a fork holds every descriptor, and SIGINT is survived.
# It is killed with a grammar worker running, and a reload's second engine process.
NOTEBOOK = """
import os, signal, sys, time
from concurrent.futures import ThreadPoolExecutor
import tokenwire

signal.signal(signal.SIGINT, lambda *_: None)
with ThreadPoolExecutor() as thread:
    client = thread.submit(tokenwire.serve, sys.argv[1], threads=1).result()
if not os.fork():
    time.sleep(300)
    os._exit(0)
os.killpg(0, signal.SIGINT)
time.sleep(1)
print(client.generate("Hi", regex="aaa").text, flush=True)
client.reload(sys.argv[1])
time.sleep(300)
"""


def servers_under(pid):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if any("tokenwire_server" in word for word in child.cmdline()):
                found.append(child)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_private_server_in_a_running_event_loop(checkpoints, fine_tunes, monkeypatch, capfd):
    # A deployment's variables must neither open the server nor stop it.
    monkeypatch.setenv("TOKENWIRE_API_KEY_FILE", "/no/such/file")
    monkeypatch.setenv("TOKENWIRE_HTTP_LISTEN", "127.0.0.1:0")
    monkeypatch.setenv("TOKENWIRE_MAX_RUNNING", "7")
    lora, prompts = fine_tunes["lora"], [f"Prompt {number}" for number in range(12)]
    settings = {"threads": 1, "max_running": 2, "max_queued": 0, "defaults": {"max_new_tokens": 5}}
    others = servers_under(os.getpid())
    capfd.readouterr()

    async def cell():
        with tokenwire.serve(checkpoints["llama"], adapter={"tuned": lora.folder}, **settings) as client:
            info = client.info()
            assert (info.limits.max_running, info.default_sampling.max_new_tokens) == (2, 5)
            assert (client.address.partition(":")[0], client.http_address) == ("127.0.0.1", "")
            with tokenwire.Client(client.address) as stranger, pytest.raises(tokenwire.UnauthenticatedError):
                stranger.generate("Hi")
            processes = [each for each in servers_under(os.getpid()) if each not in others]
            assert client.api_key not in str([(each.cmdline(), each.environ()) for each in processes])

            monkeypatch.chdir(lora.folder.parent)  # as %cd does, and the server does not follow
            client.load_adapter("again", lora.folder.name)
            for name in ("tuned", "again"):
                lora.check(lambda name=name, **options: client.generate(adapter=name, **options))

            alone = [client.generate(prompt).token_ids for prompt in prompts]
            assert [reply.token_ids for reply in client.generate_many(prompts)] == alone
            async with client.as_async() as same:
                assert [reply.token_ids for reply in await same.generate_many(prompts)] == alone
                assert (await same.load_adapter("again", lora.folder.name)).source == str(lora.folder)
        return processes

    processes = asyncio.run(cell())
    assert len(processes) >= 2
    assert all(map(is_gone, processes))
    assert "request_id" not in capfd.readouterr().err


@pytest.mark.parametrize(("moment", "count"), [("starting", 2), ("reloading", 4)])
def test_no_process_outlives_a_killed_python(checkpoints, moment, count):
    command = [sys.executable, "-c", NOTEBOOK, checkpoints["llama"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as notebook:
        try:
            if moment == "reloading":
                assert notebook.stdout.readline() == b"aaa\n"
            wait_until(lambda: len(servers_under(notebook.pid)) == count)
            processes = servers_under(notebook.pid)
            notebook.kill()
            wait_until(lambda: all(map(is_gone, processes)))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(notebook.pid, signal.SIGKILL)  # its fork


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_runing": 2}, "'max_runing' is not a known key; did you mean max_running"),
        ({"max_running": 0}, "max_running must be a whole number from 1"),
        ({"defaults": {"temperature": -1}}, r"\[defaults\] temperature"),
        ({"listen": "127.0.0.1:1"}, "a private server takes no listen"),
    ],
)
def test_a_bad_setting_raises_the_servers_message(settings, message):
    with pytest.raises(tokenwire.StartupError, match=message):
        tokenwire.serve("some/model", **settings)


def test_without_the_server_extra_it_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules.update(torch=None, pydantic=None)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(tokenwire.StartupError, match=r"install tokenwire with its \[server\] extra"):
        tokenwire.serve("some/model")


def command(*arguments):
    return run(sys.executable, "-m", "tokenwire", *arguments, env=os.environ | {"TOKENWIRE_THREADS": "1"})


def test_batch_with_a_model(checkpoints, tmp_path):
    (rows := tmp_path / "rows.txt").write_text("One\nTwo\n")
    out = tmp_path / "out.jsonl"
    result = command(
        "batch", rows, "-o", out, "--model", checkpoints["llama"], "--max-new-tokens", 2, "--json"
    )
    assert (result.returncode, json.loads(result.stdout)["failed"]) == (0, 0)
    assert out.read_text().count("finish_reason") == 2


def test_chat_with_a_model_survives_ctrl_c_and_ends_its_server(checkpoints):
    chat = [sys.executable, "-m", "tokenwire", "chat", "--model", str(checkpoints["llama"])]
    others = servers_under(os.getpid())
    variables = os.environ | {"TERM": "xterm", "TOKENWIRE_THREADS": "1"}
    with on_terminal([*chat, "--max-new-tokens", "3", "--no-history"], **variables) as terminal:
        terminal.expect(">")
        processes = [each for each in servers_under(os.getpid()) if each not in others]
        terminal.type("\x03")
        terminal.expect(">")
        terminal.type("Hi\r")
        terminal.expect("tokens/s")
        terminal.expect(">")
        terminal.type("/exit\r")
        assert terminal.exit_status() == 0
    assert len(processes) >= 2
    assert all(map(is_gone, processes))


def test_a_model_that_cannot_be_served_is_one_line(tmp_path):
    result = command("generate", "Hi", "--model", tmp_path)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert str(tmp_path) in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat", "--address", "127.0.0.1:1"], "cannot go with --address"),
        (["eval", "no-such-file.jsonl"], "no-such-file.jsonl"),
    ],
)
def test_a_mistake_is_reported_before_any_model_loads(tmp_path, arguments, message):
    result = command(*arguments, "--model", tmp_path)
    assert result.returncode == 2
    assert message in result.stderr
