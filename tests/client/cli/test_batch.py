"""`tokenwire batch`, run as a process."""

import json
import sys
import threading
from pathlib import Path

import pytest
from google.rpc.error_details_pb2 import BadRequest, RetryInfo
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckResponse

from tests.client.support.fake_server import PATIENCE_SECONDS, FakeServer, abort, last_chunk
from tests.client.support.pseudo_terminal import on_terminal

PROMPTS = list("abcdef")
ANSWERS = list("ABCDEF")


class ShoutingServer(FakeServer):
    """Answers a prompt in capitals, after `before(prompt, context)`, which may wait or abort."""

    def __init__(self):
        super().__init__()
        self.info.has_chat_template = False
        self.info.limits.max_running = 3
        self.before = lambda prompt, context: None

    def GenerateStream(self, request, context):
        self.requests.append(request)
        self.before(request.prompt, context)
        chunk = last_chunk(request.prompt.upper())
        chunk.summary.fingerprint = self.info.adapter_fingerprints.get(request.adapter, self.info.fingerprint)
        yield chunk


@pytest.fixture
def server():
    fake = ShoutingServer()
    yield fake
    fake.stop()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(tmp_path, out):
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS))
    return ["batch", tmp_path / "in.txt", "-o", out]


def results(out):
    return [json.loads(line) for line in out.read_text().splitlines()]


def answers(out):
    return [result.get("text") or result["error_code"] for result in results(out)]


def test_rows_pass_a_slow_one_and_are_recorded_in_order(cli, server, batch, out):
    last_arrived, overtaken = threading.Event(), []

    def hold_the_first(prompt, _):
        if prompt == "a":
            overtaken.append(last_arrived.wait(PATIENCE_SECONDS))
        if prompt == "f":
            last_arrived.set()

    server.before = hold_the_first
    assert cli(*batch, "--cache-salt", "secret") == (0, "", "")
    assert (answers(out), overtaken) == (ANSWERS, [True])
    assert "secret" not in out.read_text()


def test_bad_rows_are_told_by_line_and_the_rest_go_on(cli, server, out):
    def refuse(prompt, context):
        if prompt == "long":
            abort(context, StatusCode.INVALID_ARGUMENT, "no \x1b[2J", blame("sampling.top_k"))

    server.before = refuse
    rows = b'{"id": 7, "prompt": "a", "seed": 1}\n\n{\n{"prompt": "long"}\n{"prompt": "b", "seed": "x"}\n'
    status, stdout, stderr = cli("batch", "-", "-o", out, "--top-k", "5", piped=rows + b'{"prompt": "c"}')
    assert (status, stdout) == (1, "")
    assert [line.split(": ")[1][:11] for line in stderr.splitlines()] == [
        "line 3",
        "line 4",
        "line 5",
        "3 of 5 rows",
    ]
    assert "line 4: no \\x1b[2J" in stderr
    assert answers(out) == ["A", "BAD_ROW", "INVALID_ARGUMENT", "BAD_ROW", "C"]
    assert [(result["line"], result["id"]) for result in results(out)][:2] == [(1, 7), (3, None)]
    sampling = next(request.sampling for request in server.requests if request.prompt == "a")
    assert (sampling.seed, sampling.top_k) == (1, 5)


def blame(field):
    return BadRequest(field_violations=[{"field": field}])


def test_it_resumes_after_a_kill(start, cli, server, out, tmp_path):
    (tmp_path / "in.csv").write_text("prompt,id\na,1\nb,2\n,3\nd,4\ne,5\n")
    batch = ["batch", tmp_path / "in.csv", "-o", out]
    server.resume.clear()
    server.before = lambda prompt, _: prompt == "d" and server.resume.wait()
    process = start(*batch)
    assert b"line 4" in process.stderr.readline()  # told once it is in the file
    process.kill()
    process.wait()
    with out.open("a") as file:
        file.write('{"line": 5, "id": "4", "te')
    server.resume.set()

    status, _, stderr = cli(*batch, "--seed", "1")
    assert (status, stderr.count("\n")) == (2, 1)
    assert "seed was unset and is 1" in stderr
    assert cli(*batch)[0] == 1
    assert answers(out) == ["A", "B", "BAD_ROW", "D", "E"]
    assert [request.prompt for request in server.requests].count("a") == 1


def test_weights_that_change_during_a_run_or_after_it_are_never_mixed(cli, server, batch, out):
    server.info.fingerprint = "old"
    server.before = lambda prompt, _: prompt == "c" and setattr(server.info, "fingerprint", "new")
    status, _, stderr = cli(*batch, "--concurrency", "1")
    assert (status, answers(out)) == (1, ["A", "B"])
    assert "the model was old and is new); the run stops at 2 of 6 rows" in stderr

    before = out.read_bytes()
    status, _, stderr = cli(*batch)
    assert (status, "was made with other weights" in stderr, out.read_bytes()) == (2, True, before)

    server.info.fingerprint, server.before = "old", lambda *_: None
    assert (cli(*batch)[0], answers(out)) == (0, ANSWERS)


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda out: out.write_text(""), lambda out: out.with_name("copy").replace(out)]
)
def test_an_output_that_is_taken_away_fails_the_run(cli, server, batch, out, harm):
    out.with_name("copy").write_text("{}")
    server.before = lambda prompt, _: prompt == "f" and harm(out)
    status, _, stderr = cli(*batch, "--concurrency", "1")  # so that there are results to lose
    assert (status, stderr) == (1, f"tokenwire: {out} was removed, replaced or edited during the run\n")


def test_so_does_a_file_in_the_place_of_its_folder(cli, server, batch, tmp_path):
    (folder := tmp_path / "results").mkdir()
    out = folder / "out.jsonl"
    server.before = lambda prompt, _: prompt == "f" and folder.rename(tmp_path / "moved") and folder.touch()
    status, _, stderr = cli(*batch[:2], "-o", out)
    assert (status, stderr) == (1, f"tokenwire: {out} was removed, replaced or edited during the run\n")


def test_each_row_has_its_own_seed_which_the_flag_decides(cli, server, tmp_path):
    for name, seed in (("a", "1"), ("b", "2"), ("c", "1")):
        flags = ["--seed", seed, "--concurrency", "1"]
        assert cli("batch", "-", "-o", tmp_path / name, *flags, piped=b"Hi\nHi\nHi\n")[0] == 0
    seeds = [request.sampling.seed for request in server.requests]
    assert (len(set(seeds)), seeds[:3]) == (6, seeds[6:])


def test_each_sample_has_a_line_and_a_seed_and_a_run_resumes_within_a_row(cli, server, out):
    def batch(n="3"):
        rows = b'{"prompt": "a", "seed": 5}\n{"prompt": ""}\n{"prompt": "b", "seed": 9}'
        return cli("batch", "-", "-o", out, "--n", n, "--concurrency", "1", "--json", piped=rows)

    assert batch()[0] == 1
    whole = out.read_text()
    assert [(result["line"], result["sample"]) for result in results(out)] == [
        (line, sample) for line in (1, 2, 3) for sample in range(3)
    ]
    out.write_text("".join(whole.splitlines(keepends=True)[:7]))
    assert "n was 3 and is 2" in batch("2")[2]
    assert (json.loads(batch()[1]), out.read_text()) == ({"rows": 9, "failed": 3, "resumed": 7}, whole)
    assert [request.sampling.seed for request in server.requests] == [5, 6, 7, 9, 10, 11, 10, 11]


def test_a_star_keeps_every_column_but_a_salt_and_names_those_that_apply(cli, out):
    rows = b"id,Question,top_k,cache_salt,note\n1,a,5,secret,\n"
    status, _, stderr = cli("batch", "-", "-o", out, "--keep", "*", "--format", "csv", piped=b"prompt,x\n,1")
    assert (status, "the columns for --prompt-column are prompt, x" in stderr) == (2, True)
    status, _, stderr = cli("batch", "-", "-o", out, "--keep", "*", "--prompt-column", "question", piped=rows)
    assert (status, "options too: top_k, cache_salt;" in stderr) == (0, True)
    assert results(out)[0]["kept"] == {"question": "a", "top_k": 5, "note": None}


def test_a_data_sets_expected_replies_are_kept_unasked(cli, out):
    rows = [{"instruction": "add", "input": "1 2", "output": "3"}, {"chosen": "it is", "rejected": "it was"}]
    assert cli("batch", "-", "-o", out, piped=json.dumps(rows).encode()) == (0, "", "")
    assert answers(out) == ["ADD\n1 2", "IT"]
    assert results(out)[0]["kept"] == {"output": "3", "chosen": None, "rejected": None}


def test_results_are_rows_for_the_next_run(cli, server, out, tmp_path):
    rows = b'{"id": 1, "text": "a", "n": 1}\n{"id": "x", "text": " ", "n": [2]}'
    assert cli("batch", "-", "-o", out, "--prompt-column", "text", "--keep", "*", piped=rows)[0] == 1
    assert cli("batch", out, "-o", tmp_path / "next", "--prompt-column", "text")[0] == 1
    assert [request.prompt for request in server.requests] == ["a", "A"]
    first, second = results(tmp_path / "next")
    assert first["kept"] == {"kept_text": "a", "text": "A", "tool_calls": [], "reasoning": ""}
    assert [(each["id_json"], each["kept_json"]) for each in (first, second)] == [
        ("1", {"n": "1"}),
        ('"x"', {"n": "[2]"}),
    ]
    assert second["error"] == "this row has no text"


def test_an_instruction_is_sent_with_its_input(cli, server, out):
    rows = b"instruction,input\nadd,1 2\ngreet,\n"
    assert (
        cli("batch", "-", "-o", out, "--prompt-column", "instruction", "--keep", "input", piped=rows)[0] == 0
    )
    assert answers(out) == ["ADD\n1 2", "GREET"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_stdout_is_named(start):
    with Path("/dev/full").open("wb") as full:
        process = start("info", stdout=full)
    assert process.communicate()[1] == b"tokenwire: cannot write stdout: No space left on device\n"
    assert process.returncode == 1


def test_only_the_weights_that_gave_results_must_stay(cli, server, out):
    def batch():
        rows = b'{"prompt": "a"}\n{"prompt": "b", "adapter": "own"}'
        return cli("batch", "-", "-o", out, "--adapter", "flag", piped=rows)

    server.info.adapter_fingerprints.update(flag="1", own="2", unused="3")
    assert batch() == (0, "", "")
    server.info.fingerprint = server.info.adapter_fingerprints["unused"] = "4"
    assert batch()[0] == 0
    server.info.adapter_fingerprints["own"] = "5"
    status, _, stderr = batch()
    assert (status, "the adapter 'own' was 2 and is 5" in stderr) == (2, True)


def test_passing_trouble_is_retried_and_a_lasting_fault_fails_its_row(cli, server, batch, out):
    troubles = {
        "a": [(StatusCode.RESOURCE_EXHAUSTED, "full", RetryInfo(retry_delay={"nanos": 1000}))] * 2,
        "b": [(StatusCode.UNAVAILABLE, "loading")] * 2,
        "c": [(StatusCode.INTERNAL, "oops")] * 2,
        "d": [(StatusCode.INTERNAL, "oops")] * 3,
    }
    server.before = lambda prompt, context: troubles.get(prompt) and abort(context, *troubles[prompt].pop())
    assert cli(*batch)[0] == 1
    assert answers(out) == ["A", "B", "C", "INTERNAL", "E", "F"]


@pytest.mark.parametrize(
    "code", [StatusCode.UNAVAILABLE, StatusCode.INTERNAL, StatusCode.DEADLINE_EXCEEDED, StatusCode.NOT_FOUND]
)
def test_trouble_that_no_row_caused_stops_the_run_and_fails_none(cli, server, batch, out, code):
    server.health.set("", HealthCheckResponse.NOT_SERVING)
    server.before = lambda prompt, context: prompt >= "c" and abort(context, code, "gone")
    status, _, stderr = cli(*batch, "--wait", "0")
    assert (status, stderr.count("\n"), answers(out)) == (1, 1, ["A", "B"])
    assert "2 of 6 rows are in" in stderr


@pytest.mark.parametrize("flags", [[], ["--prompt-column", "a"]])
def test_a_flag_that_the_server_refuses_is_told_once(cli, server, batch, out, flags):
    server.before = lambda _, context: abort(
        context, StatusCode.INVALID_ARGUMENT, "no", blame("sampling.top_p")
    )
    status, _, stderr = cli(*batch, *flags, "--top-p", "2")
    assert (status, stderr.count("\n"), answers(out)) == (1, 1, [])


def test_a_gold_reply_is_refused_or_held_out(cli, server, tmp_path, out):
    gold = {"role": "assistant", "content": "Paris"}
    piped = json.dumps({"chat": [{"role": "user", "content": "Capital?"}, gold]}).encode()
    status, _, stderr = cli("batch", "-", "-o", tmp_path / "shown", "--prompt-column", "Chat", piped=piped)
    assert (status, stderr.count("\n"), "give --hold-out" in stderr) == (2, 1, True)
    assert not (tmp_path / "shown").exists()
    assert cli("batch", "-", "-o", out, "--prompt-column", "chat", "--hold-out", piped=piped) == (0, "", "")
    assert [len(request.chat.messages) for request in server.requests] == [1]
    assert results(out)[0]["held_out"] == gold
    assert json.loads(results(out)[0]["tokenwire_batch"])["settings"].keys() >= {"hold_out", "prompt_column"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hold-out"], "no row ends with an assistant message"),
        (["--hold-out", "--continue-final-message"], "--hold-out removes the message"),
        (["--prompt-column", "text", "--format", "lines"], "--prompt-column text: the input has no column"),
        (["--prompt-column", "a", "--keep", "b"], "--keep b: the input has no column"),
        (["--n", "2", "--temperature", "0"], "would give equal replies"),
        (["--dimensions", "8"], "--dimensions does not apply to this model, whose task is to generate"),
    ],
)
def test_a_flag_that_can_have_no_effect_is_refused(cli, batch, out, flags, message):
    status, _, stderr = cli(*batch, *flags)
    assert (status, message in stderr, out.exists()) == (2, True, False)


def test_an_unreadable_input_makes_no_file(cli, out):
    status, _, stderr = cli("batch", "-", "-o", out, piped=b'{"question": "Why?"}')
    assert (status, stderr.count("\n"), out.exists()) == (2, 1, False)
    assert "line 1: unknown key 'question'; send it with --prompt-column question" in stderr


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_says_how_to_resume(server, batch):
    server.resume.clear()
    server.before = lambda prompt, _: prompt == "f" and server.resume.wait()
    command = [sys.executable, "-m", "tokenwire", *batch, "--address", server.address]
    with on_terminal(command, PYTHONIOENCODING="ascii") as terminal:
        terminal.expect("5/6")
        terminal.type("\x03")
        assert terminal.exit_status() == 130
    assert terminal.text.endswith("the same command resumes\r\n")
