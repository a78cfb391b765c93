"""`tokenwire chat`, on a terminal and on pipes."""

import json
import sys
from contextlib import ExitStack
from subprocess import PIPE

import pytest
from grpc import StatusCode

from tests.client.support.fake_server import last_chunk
from tests.client.support.pseudo_terminal import on_terminal
from tokenwire._cli.commands.chat.history import PrivateHistory
from tokenwire.v1 import inference_pb2 as pb

CTRL_A, CTRL_C, CTRL_D, UP, ALT_ENTER = "\x01", "\x03", "\x04", "\x1b[A", "\x1b\r"
REPLY = "Hello 🦙"


@pytest.fixture
def chat(server, tmp_path):
    with ExitStack() as stack:

        def start(*flags, redirection="", **variables):
            shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
            command = [*shell, sys.executable, "-m", "tokenwire", "chat", "--address", server.address, *flags]
            terminal = stack.enter_context(on_terminal(command, HOME=str(tmp_path), **variables))
            terminal.expect(">")
            return terminal

        yield start


def say(terminal, keys, outcome="4.0 tokens/s"):
    terminal.type(f"{keys}\r")
    terminal.expect(outcome)
    terminal.expect(">")


def leave(terminal):
    terminal.type(CTRL_D)
    assert terminal.exit_status() == 0
    assert "Traceback" not in terminal.text


def conversations(server):
    return [[message.content for message in request.chat.messages] for request in server.requests]


def test_turns_editing_and_history(chat, server, tmp_path):
    terminal = chat("--system", "Be brief.", "--temperature", "0.5")
    say(terminal, f"there{CTRL_A}Hi ")
    say(terminal, f"{UP}{ALT_ENTER}again")
    say(terminal, "/clear", "forgotten")
    say(terminal, "/help", "starts over")
    say(terminal, "Anew")
    terminal.type("/exit\r")
    assert terminal.exit_status() == 0
    assert conversations(server) == [
        ["Be brief.", "Hi there"],
        ["Be brief.", "Hi there", REPLY, "Hi there\nagain"],
        ["Be brief.", "Anew"],
    ]
    roles = [message.role for message in server.requests[1].chat.messages]
    assert roles == [pb.ROLE_SYSTEM, pb.ROLE_USER, pb.ROLE_ASSISTANT, pb.ROLE_USER]
    assert server.requests[1].sampling.temperature == 0.5
    assert (tmp_path / ".local/state/tokenwire/chat_history").stat().st_mode & 0o777 == 0o600

    terminal = chat()
    terminal.type(UP + UP)
    terminal.expect("Anew")


def test_ctrl_c_stops_the_reply_and_not_the_chat(chat, server):
    server.hang()
    terminal = chat()
    for question in ("One", "Two"):
        terminal.type(f"{question}\r")
        terminal.expect("Hello")
        terminal.type(CTRL_C)
        terminal.expect("the reply was stopped")
        terminal.expect(">")
    assert server.saw_cancel()
    terminal.type(f"never sent{CTRL_C}")
    terminal.expect("\n>")
    leave(terminal)
    first, (question, part, follow_up) = conversations(server)
    assert (first, question, part[:5], follow_up) == (["One"], "One", "Hello", "Two")
    assert terminal.received.rfind(b"\x1b[?25h") > terminal.received.rfind(b"\x1b[?25l")  # the cursor is back


def test_a_failed_turn_is_left_out_and_the_chat_goes_on(chat, server, tmp_path):
    terminal = chat("--no-history")
    say(terminal, "One")
    server.fail_with(StatusCode.INVALID_ARGUMENT, "the prompt does not fit")
    say(terminal, "Two", "the prompt does not fit; /clear starts over")
    server.recover()
    say(terminal, "Three")
    leave(terminal)
    assert conversations(server)[-1] == ["One", REPLY, "Three"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("flags", "shown"), [([], "* a \\U0001f999 \\x1b]0;b"), (["--plain"], "- **a** ")])
def test_a_terminal_without_emoji_gets_no_codes_from_the_model(chat, server, flags, shown):
    server.chunks = [last_chunk("- **a** 🦙 \x1b]0;b")]
    terminal = chat(*flags, PYTHONIOENCODING="ascii")
    say(terminal, "Hi")
    leave(terminal)
    assert shown in terminal.text
    assert b"\x1b]" not in terminal.received


def test_a_redirected_stdout_gets_only_the_replies(chat, tmp_path):
    terminal = chat(redirection='> "$HOME/replies"')
    say(terminal, "Hi")
    leave(terminal)
    assert (tmp_path / "replies").read_text() == f"{REPLY}\n"


def test_piped_lines_are_turns_and_a_bad_one_fails_alone(cli, server):
    status, stdout, stderr = cli("chat", piped=b"\xef\xbb\xbfOne\r\n\nb\xffd\nTwo")
    assert (status, stdout, stderr.count("\n")) == (1, f"{REPLY}\n{REPLY}\n", 1)
    assert conversations(server) == [["One"], ["One", REPLY, "Two"]]


def test_commands_are_not_sent_and_other_slashes_are(cli, server):
    status, stdout, stderr = cli("chat", piped=b"/help\n/no_think\n /Quit \nnever sent")
    assert (status, stdout, "/exit leaves" in stderr) == (0, f"{REPLY}\n", True)
    assert conversations(server) == [["/no_think"]]


def test_the_adapter_is_switched_within_a_conversation(cli, server):
    server.info.adapters.append("Tuned")
    turns = b"One\n/adapter Tuned\nTwo\n/adapter tuned\n/adapter\n/adapter @model\nThree"
    status, _, stderr = cli("chat", piped=turns)
    assert [request.adapter for request in server.requests] == ["", "Tuned", ""]
    assert conversations(server)[-1] == ["One", REPLY, "Two", REPLY, "Three"]
    assert status == 1
    assert stderr.splitlines() == [
        "tokenwire: there is no adapter 'tuned'; the server has @model, Tuned",
        "tokenwire: Tuned answers; the server has @model, Tuned",
    ]


def test_piped_turns_may_be_utf_16(cli, server):
    assert cli("chat", piped="Café\r\nTwo\r\n".encode("utf-16"))[0] == 0
    assert conversations(server)[-1] == ["Café", REPLY, "Two"]


def test_json_answers_each_line_before_the_next_and_a_closed_pipe_is_quiet(start):
    process = start("chat", "--json", stdin=PIPE)
    process.stdin.write(b"One\n")
    process.stdin.flush()
    reply = json.loads(process.stdout.readline())
    assert (reply["text"], reply["token_ids"], reply["summary"]["seed"]) == (REPLY, [10, 11, 2], 7)
    process.stdout.close()
    process.stdin.write(b"Two\n")
    process.stdin.close()
    assert (process.wait(), process.stderr.read()) == (141, b"")


@pytest.mark.parametrize(
    ("flags", "has_template", "message"),
    [(["--echo-prompt"], True, "--echo-prompt"), ([], False, "no chat template"), ([], True, "is empty")],
)
def test_refusals(cli, server, flags, has_template, message):
    server.info.has_chat_template = has_template
    status, stdout, stderr = cli("chat", *flags)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert message in stderr


def test_the_history_file_is_bounded_and_optional(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr("tokenwire._cli.commands.chat.history.MAX_ENTRIES", 2)
    for entry in ("oldest", "two\nlines", "newest", " secret", "x" * 10_001):
        PrivateHistory().store_string(entry)
    file = tmp_path / "tokenwire/chat_history"
    assert PrivateHistory().load_history_strings() == ["newest", "two\nlines"]
    assert "oldest" not in file.read_text()

    monkeypatch.setenv("XDG_STATE_HOME", str(file))  # no folder can be made there
    PrivateHistory().store_string("lost")
    assert PrivateHistory().load_history_strings() == []
