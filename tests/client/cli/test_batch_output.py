"""The file of results: a stored format."""

import hashlib
import json
import resource

import pytest

from tokenwire._cli.commands.batch.output import open_results
from tokenwire._cli.failures import WriteError
from tokenwire._cli.rows.input import read_batch
from tokenwire._cli.rows.row import Columns, Row

ROWS = [Row(2), Row(3), Row(5)]
RESULTS = [{"line": 2, "text": "é\n"}, {"line": 3, "error": "no"}, {"line": 5, "text": ""}]

# Never edit these: they stand for the files that users have.
INPUT_OF_VERSION_1 = b"id,prompt,label\na,One,x\nb,,y\nc,Three,z\n"
VERSION_1 = (
    '{"format": "tokenwire-batch", "version": 1, "rows": 3, "input_sha256": '
    '"6efaf97729bcc90cf59b3605513fd230d9844e0a5b2792fd77e73fc6670eb5cb", "settings": {"model": "tiny", '
    '"input_format": "csv", "prompts": "chat", "keep": ["label"], "temperature": 0.0, "stop": ["END"]}}\n'
    '{"line": 2, "id": "a", "kept": {"label": "x"}, "text": "Hi", "token_ids": [2], "logprobs": [], '
    '"prompt_logprobs": [], "summary": {"finish_reason": "eos", "matched_stop": "", "usage": '
    '{"prompt_tokens": 5, "completion_tokens": 3, "cached_prompt_tokens": 4, "truncated_prompt_tokens": 0}, '
    '"seed": 7, "request_id": "r1", "timings": {"queue_seconds": 0.125, "first_token_seconds": 0.25, '
    '"total_seconds": 0.75}, "overridden": []}}\n'
    '{"line": 3, "id": "b", "kept": {"label": "y"}, "error": {"code": "BAD_ROW", "message": "no prompt"}}\n'
)
INPUT_OF_VERSION_2 = b"id,instruction,input,history\na,Add,1 2,old\nb,,,\nc,Greet,me,long ago\nd,,,\n"
VERSION_2 = (
    '{"format": "tokenwire-batch", "version": 2, "rows": 4, "input_sha256": '
    '"9d6c454fc80f5401901477b3c7b7a4c0cf74c2abd49daad78a69bc40cde088e4", "settings": {"model": "tiny", '
    '"input_format": "csv", "prompts": "chat", "keep": ["history"], "prompt_column": "instruction", '
    '"seed": 1}}\n'
    '{"line": 2, "id": "a", "kept": {"history": "old"}, "text": "Hello \\ud83e\\udd99", "token_ids": [10,'
    ' 11, 2], "logprobs": [], "prompt_logprobs": [], "summary": {"finish_reason": "eos", '
    '"matched_stop": "", "usage": {"prompt_tokens": 5, "completion_tokens": 3, "cached_prompt_tokens": '
    '4, "truncated_prompt_tokens": 0, "reasoning_tokens": 0}, "seed": 7, "request_id": "r1", "timings":'
    ' {"queue_seconds": 0.125, "first_token_seconds": 0.25, "total_seconds": 0.75}, "overridden": [], '
    '"fingerprint": "a-b"}, "tool_calls": [], "reasoning": ""}\n'
    '{"line": 3, "id": "b", "kept": {"history": null}, "error": {"code": "BAD_ROW", "message": "this '
    'row has no instruction"}}\n'
)


def accept(row, result):
    """Refuses no stored result."""


def finish(path, sha256="abc", settings=None):
    with open_results(path, sha256, settings or {"seed": 1}, ROWS, accept) as results:
        for result in RESULTS[results.done :]:
            results.append(result)
    return results.done, results.failed


@pytest.fixture
def out(tmp_path):
    finish(tmp_path / "out")
    return tmp_path / "out"


def test_version_1_resumes_and_its_fields_are_still_written(cli, server, tmp_path):
    out = tmp_path / "out"
    out.write_text(VERSION_1)
    flags = ["--keep", "label", "--temperature", "0", "--stop", "END", "--json"]
    server.info.fingerprint = server.chunks[-1].summary.fingerprint = "new"
    status, stdout, stderr = cli("batch", "-", "-o", out, *flags, piped=INPUT_OF_VERSION_1)
    assert stderr.count("an earlier release began this run") == 1
    assert (status, json.loads(stdout)) == (1, {"rows": 3, "failed": 1, "resumed": 2})
    old, new = json.loads(VERSION_1.splitlines()[1]), json.loads(out.read_text().removeprefix(VERSION_1))
    assert (new["id"], new["kept"], len(server.requests)) == ("c", {"label": "z"}, 1)
    assert old.keys() <= new.keys()
    assert old["summary"].pop("usage").items() <= new["summary"]["usage"].items()
    assert old["summary"].items() <= new["summary"].items()


def test_version_2_resumes_with_its_prompts_and_seeds_and_in_its_form(cli, server, tmp_path):
    (out := tmp_path / "out").write_text(VERSION_2 + '{"line": 4, "id')
    flags = ["--prompt-column", "instruction", "--keep", "history", "--seed", "1", "--json"]
    server.info.fingerprint = server.chunks[-1].summary.fingerprint = "a-b"
    stdout = cli("batch", "-", "-o", out, *flags, piped=INPUT_OF_VERSION_2)[1]
    assert json.loads(stdout) == {"rows": 4, "failed": 2, "resumed": 2}
    [request] = server.requests
    assert [message.content for message in request.chat.messages] == ["Greet\nme"]
    assert request.sampling.seed == 235935842705873
    _, answered, failed, *new = map(json.loads, out.read_text().splitlines())
    assert new == [
        answered | {"line": 4, "id": "c", "kept": {"history": "long ago"}, "prompt_token_ids": []},
        failed | {"line": 5, "id": "d"},
    ]


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_2])
def test_earlier_results_can_be_read_as_rows(tmp_path, stored):
    (tmp_path / "in").write_text(stored)
    rows = read_batch(str(tmp_path / "in"), None, None, Columns(prompt="text")).rows
    assert [(row.problem, row.fields["id"], bool(row.fields["text"])) for row in rows] == [
        (None, "a", True),
        (None, "b", False),
    ]


@pytest.mark.parametrize("zeros", [0, 1, 4096])
def test_a_kill_or_a_power_loss_at_any_byte_loses_and_doubles_nothing(out, monkeypatch, zeros):
    monkeypatch.setattr("os.fsync", lambda _: None)
    whole = out.read_bytes()
    for size in range(len(whole) + 1):
        out.write_bytes(whole[:size] + bytes(zeros))
        assert (finish(out), out.read_bytes()) == ((3, 1), whole)


@pytest.mark.parametrize(
    ("edit", "other", "message"),
    [
        (str, {"sha256": "def"}, "another input"),
        (str, {"settings": {"top_k": 2}}, "seed was 1 and is unset, top_k was unset and is 2"),
        (lambda _: "\0" * 100 + "a disk image", {}, "not a file of"),
        (lambda _: "notes", {}, "not a file of"),
        (lambda _: '{"prompt": "Hi"}\n', {}, "not a file of"),
        (lambda text: text.replace('version\\": 3', 'version\\": 4'), {}, "format version 4"),
        (lambda text: text.replace("{", "[", 2).replace("[", "{", 1), {}, "its line 1 has no header"),
        (lambda text: text.replace('{"line": 3, "error": "no"}\n', ""), {}, "its line 2 is not"),
        (lambda text: text + "my note", {}, "its line 4 is not"),
    ],
)
def test_a_file_of_something_else_is_left_alone(out, edit, other, message):
    text = edit(out.read_text())
    out.write_text(text)
    with pytest.raises(ValueError, match=message):
        finish(out, **other)
    assert out.read_text() == text


GOLD = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}


@pytest.mark.parametrize(
    ("piped", "settings", "flags", "lines"),
    [
        (b"prompt\na\nPrompt\nb\n", {"input_format": "csv"}, [], [2, 4]),
        (
            b"prompt,thinking\na,1 + 1\nb,2 + 2\n",
            {"input_format": "csv", "keep": ["thinking"]},
            ["--keep", "thinking"],
            [2, 3],
        ),
        (f"{json.dumps(GOLD)}\n".encode() * 2, {"input_format": "jsonl"}, [], [1, 2]),
    ],
)
def test_version_1_goes_on_as_it_began_under_a_new_fingerprint(
    cli, server, tmp_path, piped, settings, flags, lines
):
    header = {"format": "tokenwire-batch", "version": 1, "rows": 2}
    header |= {"input_sha256": hashlib.sha256(piped).hexdigest()}
    header |= {"settings": {"model": "tiny", "prompts": "chat", **settings}}
    first = {"line": lines[0], "text": "Hi", "summary": {"fingerprint": "sampled"}}
    (out := tmp_path / "out").write_text(stored := f"{json.dumps(header)}\n{json.dumps(first)}\n")

    def resume(fingerprint):
        server.info.fingerprint = server.chunks[-1].summary.fingerprint = fingerprint
        return cli("batch", "-", "-o", out, *flags, piped=piped)[0]

    assert (resume("retrained-whole"), resume("sampled-whole"), resume("sampled-other")) == (2, 0, 2)
    assert json.loads(out.read_text().removeprefix(stored))["line"] == lines[1]


def test_a_write_that_fails_names_the_file_and_the_run_resumes(out):
    whole, limits = out.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    out.unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) - 5, limits[1]))
    try:
        with pytest.raises(WriteError, match=f"^cannot write {out}: File too large$"):
            finish(out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (finish(out), out.read_bytes()) == ((3, 1), whole)


def test_a_name_that_promises_another_format_gets_a_warning(tmp_path, capsys):
    assert finish(tmp_path / "out.CSV") == (3, 1)
    assert "will hold JSON Lines, not CSV" in capsys.readouterr().err


def test_a_run_that_got_no_result_binds_no_other(out):
    out.write_text(VERSION_1.splitlines(keepends=True)[0])
    assert finish(out, settings={"seed": 2}) == (3, 1)
    assert json.loads(json.loads(out.read_text().splitlines()[0])["tokenwire_batch"])["settings"] == {
        "seed": 2
    }


def test_two_runs_cannot_share_a_file_and_a_folder_is_none(out):
    with (
        open_results(out, "abc", {"seed": 1}, ROWS, accept),
        pytest.raises(ValueError, match="another `tokenwire"),
    ):
        finish(out)
    with pytest.raises(ValueError, match="regular file"):
        finish(out.parent)
