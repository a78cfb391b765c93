"""The server and its callers as separate processes."""

import json
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.http.clients import call
from tests.support.models.checkpoints import SMOL
from tests.support.models.scripted import prompt_for
from tests.support.processes import BIN, needs, run, server_process
from tests.support.server import PATIENCE
from tokenwire_server.serving.mailbox import MAX_MERGED_TOKENS

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def smol():
    with server_process(SMOL, "--device", "cpu") as server:
        yield server


def tokenwire(server, *arguments):
    result = run(BIN / "tokenwire", *arguments, "--address", server.address)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_command_that_the_server_suggests_streams_a_reply(smol):
    program, *arguments = shlex.split(re.search(r"Try: (.*)", smol.log)[1])
    result = run(program, *arguments, "--temperature", 0, "--max-new-tokens", 20)
    assert result.returncode == 0
    assert "lighthouses" in result.stdout.lower()


def test_info_health_and_tokenize(smol):
    info = json.loads(tokenwire(smol, "info", "--json"))
    assert (info["model"], info["runner"], info["dtype"]) == (SMOL, "native", "bfloat16")
    assert "SERVING" in tokenwire(smol, "health")
    assert (
        "<|im_start|>user\nHi<|im_end|>"
        in json.loads(tokenwire(smol, "tokenize", "Hi", "--json"))["rendered_prompt"]
    )


@needs("grpcurl")
def test_grpcurl_streams_through_reflection(smol):
    sampling = {"temperature": 0, "max_new_tokens": MAX_MERGED_TOKENS + 1, "ignore_eos": True}
    body = {"prompt": "The capital of France is", "sampling": sampling}
    call = [smol.address, "tokenwire.v1.InferenceService/GenerateStream"]
    output = run("grpcurl", "-plaintext", "-d", json.dumps(body), *call).stdout
    messages = json.loads("[" + output.replace("}\n{", "},{") + "]")
    assert "".join(message.get("text", "") for message in messages).startswith(" Paris")
    assert len(messages) > 1
    assert "summary" in messages[-1]
    described = run("grpcurl", "-plaintext", smol.address, "describe")
    assert (described.returncode, "grpc.reflection.v1.ServerReflection is a" in described.stdout) == (0, True)
    refused = run("grpcurl", "-plaintext", "-d", '{"prompt": ""}', *call)
    assert "google.rpc.BadRequest" in refused.stderr


@pytest.mark.parametrize("flag", ["--listen", "--health-listen", "--http-listen"])
def test_a_taken_port_is_one_line(smol, flag):
    ports = {"--listen": "127.0.0.1:0", flag: smol.address}
    result = run(BIN / "tokenwire-server", "--model", SMOL, *(f"{flag}={at}" for flag, at in ports.items()))
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        f"tokenwire-server: cannot listen on {smol.address}: it is in use, or not this machine's"
    ]


def test_a_model_too_big_for_memory_is_one_line(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["llama"], tmp_path / "huge")
    sizes = {"hidden_size": 2**20, "intermediate_size": 2**22}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | sizes))
    result = run(BIN / "tokenwire-server", "--model", folder, "--listen", "127.0.0.1:0", "--device", "cpu")
    listening, failure = result.stderr.splitlines()
    assert (result.returncode, "listening on" in listening) == (1, True)
    assert re.fullmatch(
        r"tokenwire-server: the model's weights need at least 983\d\d\.\d GiB, .*nf4", failure
    )


def test_a_signal_during_loading_exits_cleanly(checkpoints):
    with server_process(checkpoints["scripted"], until="listening on") as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log


def test_without_a_compiler_the_server_says_so_once_and_uses_torch(checkpoints, tmp_path):
    variables = {"PATH": tmp_path, "CXX": "", "TOKENWIRE_KERNEL_CACHE": tmp_path}
    with server_process(checkpoints["scripted"], "--device", "cpu", **variables) as server:
        assert json.loads(tokenwire(server, "info", "--json"))["runner"] == "torch"
        assert tokenwire(server, "generate", "--raw", prompt_for("json")) == '{"a":1}'
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert server.log.count("no C++ compiler") == 1


def test_a_built_wheel_is_pure_and_serves_on_the_native_runner(checkpoints, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("client", "server"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    built = run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
    assert built.returncode == 0, built.stderr
    (wheel,) = source.glob("dist/*-py3-none-any.whl")
    assert run(BIN / "pip", "install", "--no-index", "--no-deps", "--target", site, wheel).returncode == 0

    located = run(
        sys.executable, "-c", "import tokenwire_server as s; print(s.__file__)", env={"PYTHONPATH": site}
    )
    assert located.stdout.startswith(str(site))
    assert (site / "tokenwire_server/models/weights/calibration.txt").is_file()
    # The kernel cache is keyed by the sources, so a wheel that lacked one would fail to find or build them.
    command = site / "bin/tokenwire-server"
    flags = ("--runner", "native", "--device", "cpu", "--http-listen", "127.0.0.1:0")
    with server_process(checkpoints["scripted"], *flags, command=command, PYTHONPATH=site) as server:
        assert f"Chat at http://{server.http_address}/ " in server.log
        assert [call(server, path).status for path in ("/", "/page/main.js", "/page/style.css")] == [200] * 3
        assert tokenwire(server, "generate", "--raw", prompt_for("json")) == '{"a":1}'
