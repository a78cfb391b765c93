"""The Go and TypeScript examples against a real server, and the check that keeps their contract."""

import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.devices import PATHS
from tests.support.models.scripted import prompt_for
from tests.support.processes import BIN, needs, run
from tests.support.server import PATIENCE, Server, wait_until

ROOT = Path(__file__).parents[2]
COMMANDS = {"go": [ROOT / ".build/go/client"], "ts": ["node", ROOT / "examples/typescript/dist/main.js"]}
LANGUAGES = [
    pytest.param("go", marks=[needs("go"), needs("protoc-gen-go"), needs("protoc-gen-go-grpc")]),
    pytest.param("ts", marks=needs("npm")),
]


@pytest.fixture(scope="module")
def server(checkpoints):
    with Server(checkpoints["scripted"], *PATHS["torch"], "--max-running", 1, "--max-queued", 0) as server:
        yield server


@pytest.fixture(scope="module", params=LANGUAGES)
def command(request, server):
    built = run("make", "-C", ROOT, f"example-{request.param}")
    assert built.returncode == 0, built.stdout + built.stderr
    return [*COMMANDS[request.param], "--address", server.address]


@pytest.fixture
def client(command, server):
    server.settle()
    return command


def failure(client, *arguments):
    """The status and the lines of details that the client reports."""
    result = run(*client, *arguments)
    assert result.returncode == 1, result.stderr
    status, *details = result.stderr.splitlines()
    return status.split(":")[0], details


def steps_once_idle(server, steps):
    wait_until(lambda: not server.open_calls)
    steps.released.set()
    server.settle()
    return steps.count


def test_a_reply_arrives_whole_with_its_summary(client):
    result = run(*client, prompt_for("unicode"))
    assert (result.returncode, result.stdout) == (0, "你好 🦙 مَرْحَبًا\n")
    assert result.stderr == "FINISH_REASON_EOS after 8 tokens\n"


def test_text_shows_as_it_is_made_and_cancelling_stops_the_work(client, server):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (
        server.steps(hold_at=3) as steps,
        subprocess.Popen([*client, prompt_for("endless")], **pipes) as process,
    ):
        assert process.stdout.read(8) == "ticktock"
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 1
        assert process.stderr.read().startswith("CANCELLED: ")
        assert steps_once_idle(server, steps) <= 4


def test_a_deadline_ends_the_call_and_its_work(client, server):
    with server.steps(hold_at=2) as steps:
        assert failure(client, "--timeout", 0.5, prompt_for("endless")) == ("DEADLINE_EXCEEDED", [])
        assert steps_once_idle(server, steps) <= 3


def test_a_bad_value_names_its_field(client):
    reported = failure(client, "--max-new-tokens", 0, "a")
    assert reported == ("INVALID_ARGUMENT", ["bad field: sampling.max_new_tokens"])


def test_a_full_queue_says_when_to_retry(client, server):
    with server.steps(hold_at=1) as steps, server.client.stream(prompt_for("thai")):
        steps.wait_until_held()
        status, (detail,) = failure(client, "a")
    assert status == "RESOURCE_EXHAUSTED"
    assert float(re.fullmatch(r"retry after: (\S+) s", detail)[1]) > 0


def test_a_fault_gives_the_id_that_is_in_the_servers_log(client, caplog):
    status, (detail,) = failure(client, prompt_for("poison"))
    assert status == "INTERNAL"
    assert re.fullmatch(r"request id: (\S+)", detail)[1] in caplog.text


@pytest.mark.parametrize(
    ("replacement", "breaks"),
    [("string request_id = 999;", True), ("", True), ("string request_id = 7; string added = 999;", False)],
    ids=["renumbered", "removed", "added"],
)
def test_a_released_field_must_keep_its_number(tmp_path, replacement, breaks):
    proto = shutil.copytree(ROOT / "protos", tmp_path / "protos") / "tokenwire/v1/inference.proto"
    proto.write_text(proto.read_text().replace("string request_id = 7;", replacement))
    result = run(
        "make", "-f", ROOT / "Makefile", "-o", ".venv/.dev", f"BIN={BIN}", "check-breaking", cwd=tmp_path
    )
    assert (result.returncode != 0, '"request_id"' in result.stdout) == (breaks, breaks), result.stdout
