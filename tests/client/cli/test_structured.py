"""Constraints and tools on the command line, and in the rows of a batch."""

import csv
import json

import pytest

from tests.client.support.every_option import (
    CALL,
    CONSTRAINTS,
    SCHEMA,
    SCHEMA_TEXT,
    TOOL,
    TOOL_KEYWORDS,
    TOOL_REQUEST,
)
from tokenwire._cli.flags.options import read_options
from tokenwire._cli.parser import build_parser
from tokenwire.v1 import inference_pb2 as pb

TOOLS = json.dumps([TOOL])
TOOL_FLAGS = ["--tools", TOOLS, "--tool-choice", "required", "--no-parallel-tool-calls"]


def options_of(*flags):
    options = read_options(build_parser().parse_args(["generate", *flags]))
    return {name: value for name, value in options.items() if value is not None}


def results(out):
    return [json.loads(line) for line in out.read_text().splitlines()]


def test_each_constraint_has_a_flag():
    assert options_of("--json-schema", SCHEMA_TEXT) == {"json_schema": SCHEMA}
    assert options_of("--regex", "@.+") == {"regex": "@.+"}
    assert options_of("--choices", "a,b", "--choices", "@c") == {"choices": ["a,b", "@c"]}
    assert options_of("--lark-grammar", 'start: "a"') == {"lark_grammar": 'start: "a"'}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_are_read_as_editors_save_them(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {
        "schema": json.dumps(SCHEMA, indent=2, ensure_ascii=False),
        "tools": TOOLS,
        "lark": 'start: "é"\n',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert options_of("--json-schema", f"@{tmp_path}/schema") == {"json_schema": SCHEMA}
    assert options_of("--tools", "@~/tools") == {"tools": [TOOL]}
    assert options_of("--lark-grammar", "@~/lark") == {"lark_grammar": 'start: "é"\n'}


@pytest.mark.parametrize(
    ("flag", "value", "saved", "message"),
    [
        ("--json-schema", "schema.json", b"", "for a file, write @FILE"),
        ("--json-schema", "@absent", b"", "cannot read 'absent': "),
        ("--json-schema", "@file", b'{\n"a": 1,}', "line 2"),
        ("--json-schema", "@file", b'{"type": 1, "type": 2}', "the key 'type' appears twice"),
        ("--json-schema", "null", b"", "expected a JSON object or list"),
        ("--tools", "@file", b"", "not valid JSON"),
        ("--lark-grammar", "@file", 'start: "é"'.encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_value_that_cannot_be_read_is_named(tmp_path, monkeypatch, flag, value, saved, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(saved)
    with pytest.raises(ValueError, match=f"{flag}: .*{message}"):
        options_of(flag, value)


def test_tools_make_the_prompt_a_chat_and_their_calls_are_printed(cli, server):
    server.info.has_chat_template = False
    server.chunks[0].tool_calls.add(**CALL)
    status, stdout, _ = cli("generate", "Hi", "--json", *TOOL_FLAGS)
    assert (status, json.loads(stdout)["tool_calls"]) == (0, [CALL])
    assert server.requests == [TOOL_REQUEST]


def test_a_chat_holds_each_turn_to_the_constraint(cli, server):
    assert cli("chat", "--json-schema", SCHEMA_TEXT, piped=b"a\nb\n")[0] == 0
    assert [request.json_schema for request in server.requests] == [SCHEMA_TEXT] * 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["generate", "Hi", "--tools", TOOLS], "--tools needs --json"),
        (["generate", "Hi", "--json", "--tools", "{}"], "tools must be a list, not dict"),
        (["chat", "--tools", TOOLS], "a chat cannot run tools"),
        (["chat", "--regex", "a", "--choices", "a"], "got regex and choices"),
        (["batch", "-", "-o", "unwritten", "--regex", "a", "--choices", "a"], "got regex and choices"),
        (["batch", "-", "-o", "unwritten", "--raw", "--tools", TOOLS], "cannot go with --raw"),
    ],
)
def test_flags_that_do_not_fit_are_one_line(cli, server, args, message):
    status, stdout, stderr = cli(*args)
    assert (status, stdout, stderr.count("\n"), server.requests) == (2, "", 1, [])
    assert message in stderr


def test_a_batch_records_calls_without_the_json_flag(cli, server, tmp_path):
    server.chunks[0].tool_calls.add(**CALL)
    out = tmp_path / "out"
    assert cli("batch", "-", "-o", out, *TOOL_FLAGS, piped=b"Hi\n") == (0, "", "")
    assert server.requests == [TOOL_REQUEST]
    assert [json.loads(result["tool_calls_json"]) for result in results(out)] == [[CALL]]


def write_csv(file, rows):
    writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in row.items()}
        )


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_row_has_its_own_constraint_or_tools(cli, server, tmp_path, suffix):
    server.info.has_chat_template = False
    rows = [{name: given} for name, (given, _) in CONSTRAINTS.items()]
    rows = [{"prompt": "Hi", **row} for row in (*rows, {}, TOOL_KEYWORDS, {"regex": "a", "choices": ["a"]})]
    source, out = tmp_path / f"in.{suffix}", tmp_path / "out"
    with source.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, rows) if suffix == "csv" else file.writelines(json.dumps(row) + "\n" for row in rows)
    assert cli("batch", source, "-o", out, "--regex", "flag", "--concurrency", "1")[0] == 1
    assert server.requests == [
        *(pb.GenerateRequest(prompt="Hi", **{name: sent}) for name, (_, sent) in CONSTRAINTS.items()),
        pb.GenerateRequest(prompt="Hi", regex="flag"),
        pb.GenerateRequest(chat=TOOL_REQUEST.chat, regex="flag"),
    ]
    assert "got regex and choices" in results(out)[-1]["error"]
