"""The `tokenwire` command, run as a process."""

import json
import math
import os
import pty
import signal
import subprocess
import sys
import tty
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest
from google.rpc.error_details_pb2 import RetryInfo
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckResponse

from tests.client.support import every_option
from tests.client.support.fake_server import last_chunk
from tokenwire import UnavailableError
from tokenwire._cli.failures import describe
from tokenwire._cli.parser import build_parser
from tokenwire.v1 import inference_pb2 as pb

USER = {"role": pb.ROLE_USER, "content": "Hi"}
SYSTEM = {"role": pb.ROLE_SYSTEM, "content": "Be brief."}


@pytest.fixture
def cli_on_terminal(start):
    """Runs the command on a terminal, and returns its exit status and all that the terminal got."""

    def run(*args, env=None):
        screen, device = pty.openpty()
        tty.setraw(device)
        process = start(*args, env=env, stdin=device, stdout=device, stderr=device)
        os.close(device)
        shown = b""
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while data := os.read(screen, 4096):
                shown += data
        os.close(screen)
        return process.wait(), shown.decode()

    return run


def test_version_through_the_installed_script():
    result = subprocess.run([Path(sys.executable).with_name("tokenwire"), "--version"], capture_output=True)
    assert (result.returncode, result.stdout.decode()) == (0, f"tokenwire {version('tokenwire')}\n")


def test_the_default_address(monkeypatch):
    monkeypatch.setenv("TOKENWIRE_ADDRESS", "")
    assert build_parser().parse_args(["info"]).address == "127.0.0.1:50051"


@pytest.mark.parametrize(
    ("has_chat_template", "args", "sent"),
    [
        (True, ["Hi"], {"chat": {"messages": [USER]}}),
        (False, ["Hi"], {"prompt": "Hi"}),
        (True, ["--raw", "Hi"], {"prompt": "Hi"}),
        (False, ["Hi", "--chat"], {"chat": {"messages": [USER]}}),
        (False, ["--system", "Be brief.", "Hi"], {"chat": {"messages": [SYSTEM, USER]}}),
    ],
)
def test_the_form_of_the_prompt(cli, server, has_chat_template, args, sent):
    server.info.has_chat_template = has_chat_template
    assert cli("generate", *args) == (0, "Hello 🦙", "")
    assert server.requests == [pb.GenerateRequest(**sent)]


def test_pipes_are_exact_in_any_locale(cli, server):
    text = "🦙\r\n\x1b[2J\n"
    server.chunks = [last_chunk(text)]
    env = {"PYTHONIOENCODING": "ascii", "LC_ALL": "C"}
    assert cli("generate", "--raw", piped=text.encode(), env=env) == (0, text, "")
    assert server.requests[0].prompt == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_prompt_as_windows_saves_it(cli, server, encoding):
    assert cli("tokenize", "--raw", piped="Café".encode(encoding))[0] == 0
    assert server.requests[0].prompt == "Café"


def test_every_flag_and_the_json_reply(cli, server):
    impossible = {"token_id": 9, "logprob": -math.inf, "token_bytes": b"\xf0"}
    server.chunks[0].logprobs.add(token_id=10, logprob=-0.5, token_bytes=b"He", top_logprobs=[impossible])
    flags = (
        "--max-new-tokens 9 --min-new-tokens 2 --temperature 0.5 --top-k 40 --top-p 0.9 --min-p 0.05 "
        f"--repetition-penalty 1.1 --presence-penalty -0.25 --frequency-penalty 0.75 --seed {2**63 - 1} "
        "--ignore-eos --logit-bias 3=-1.5 --logit-bias 4=2 --stop END --stop \n --stop-token-ids 5 "
        "--stop-token-ids 6 --top-logprobs 0 --prompt-logprobs --echo-prompt --no-skip-special-tokens "
        "--truncation keep_end --request-id r1 --cache-salt team --adapter sql "
        "--max-reasoning-tokens 0 --typical-p 0.8 --no-separate-reasoning "
        "--no-repeat-ngram-size 3 --num-beams 4 --length-penalty -0.5 --early-stopping --processed-logprobs "
        "--max-prompt-tokens 7 --prompt-only --return-prompt-token-ids"
    )
    status, stdout, stderr = cli("generate", *flags.split(" "), "Hi", "--raw", "--json")
    assert server.requests == [every_option.REQUEST]
    assert (status, stderr, stdout.count("\n")) == (0, "", 1)
    reply = json.loads(stdout)
    assert (reply["text"], reply["token_ids"]) == ("Hello 🦙", [10, 11, 2])
    assert (reply["summary"]["finish_reason"], reply["summary"]["usage"]["prompt_tokens"]) == ("eos", 5)
    top = {"token_id": 9, "logprob": None, "token_bytes": [240]}
    assert reply["logprobs"] == [
        {"token_id": 10, "logprob": -0.5, "token_bytes": [72, 101], "top_logprobs": [top]}
    ]


@pytest.mark.parametrize(
    ("finish_reason", "limit"),
    [
        (pb.FINISH_REASON_MAX_TOKENS, "--max-new-tokens"),
        (pb.FINISH_REASON_CONTEXT_FULL, "the end of the model's context"),
    ],
)
def test_cuts_are_always_told(cli, server, finish_reason, limit):
    server.chunks = [last_chunk("Hello", finish_reason, truncated_prompt_tokens=20)]
    assert cli("generate", "Hi") == (
        0,
        "Hello",
        "tokenwire: the prompt was truncated from 25 tokens to 5\n"
        f"tokenwire: the reply was cut at token 3 by {limit}\n",
    )


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_overridden_fields_are_always_told(cli, server, flags):
    server.chunks[-1].summary.overridden.extend(["sampling.temperature", "truncation"])
    status, _, stderr = cli("generate", "Hi", *flags)
    assert status == 0
    assert stderr == "tokenwire: the server used its fixed value for sampling.temperature, truncation\n"


def test_a_terminal_gets_no_escape_codes_and_a_summary(cli_on_terminal, server):
    server.chunks = [pb.GenerateStreamResponse(text="a\x1b"), last_chunk("[2J\x9b\x07\r\n\té")]
    assert cli_on_terminal("generate", "Hi", env={"PYTHONIOENCODING": "utf-8"}) == (
        0,
        "a\\x1b[2J\\x9b\\x07\n\té\n"
        "tokenwire: finished with eos, 5 prompt + 3 new tokens, first after 0.25 s, 4.0 tokens/s, seed 7\n",
    )


def test_a_terminal_without_emoji_and_a_failure_in_mid_line(cli_on_terminal, server):
    server.chunks.pop()
    server.fail_with(StatusCode.INTERNAL, "two\nlines \x1b[2J🦙")
    assert cli_on_terminal("generate", "Hi", env={"PYTHONIOENCODING": "ascii"}) == (
        1,
        "Hello \\U0001f999\ntokenwire: INTERNAL: two lines \\x1b[2J\\U0001f999\n",
    )


def test_it_does_not_wait_for_a_prompt_on_a_terminal(cli_on_terminal):
    assert cli_on_terminal("generate") == (2, "tokenwire: give a PROMPT, or pipe one to stdin\n")


@pytest.mark.parametrize(
    ("args", "piped", "message"),
    [
        (["Hi", "--raw", "--system", "x"], b"", "--system needs a chat"),
        (["Hi", "--temp", "1"], b"", "unrecognized arguments: --temp 1"),
        (["Hi", "--top-logprobs", "0"], b"", "need --json"),
        (["Hi", "--logit-bias", "3"], b"", "expected ID=BIAS"),
        (["Hi", "--logit-bias", "3=1", "--logit-bias", "3=2"], b"", "names the same token twice"),
        (["Hi", "--top-k", str(2**31)], b"", "top_k must fit in a signed 32-bit integer"),
        (["Hi", "--tls-ca", "absent.pem"], b"", "cannot read absent.pem: No such file"),
        ([], b"a\xff", "cannot read stdin: line 1 is not UTF-8 text"),
        ([], b"", "stdin is empty"),
    ],
)
def test_bad_usage_is_one_line(cli, server, args, piped, message):
    status, stdout, stderr = cli("generate", *args, piped=piped)
    assert (status, stdout, stderr.count("\n"), server.requests) == (2, "", 1, [])
    assert message in stderr


def test_no_server(cli, dead_address):
    status, stdout, stderr = cli("health", "--address", dead_address)
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert stderr.startswith(f"tokenwire: cannot connect to {dead_address} (")
    assert "start a server with `tokenwire-server --model MODEL`" in stderr


def test_a_failed_handshake_names_its_cause():
    message = (
        "failed to connect to all addresses; last error: UNKNOWN: ipv4:127.0.0.1:1: Tls handshake failed "
        "(TSI_PROTOCOL_FAILURE): SSL_ERROR_SSL: error:1000007d:SSL routines:OPENSSL_internal:"
        "CERTIFICATE_VERIFY_FAILED: unable to get local issuer certificate: OK"
    )
    line = describe(UnavailableError("UNAVAILABLE", message), "127.0.0.1:1")
    assert line.startswith("cannot connect to 127.0.0.1:1 (unable to get local issuer certificate);")


def test_a_loading_server_is_not_a_missing_one(cli, server):
    server.fail_with(StatusCode.UNAVAILABLE, "loading")
    assert cli("tokenize", "Hi") == (1, "", f"tokenwire: {server.address} is unavailable: loading\n")


def test_overload_says_when_to_try_again(cli, server):
    server.chunks = []
    server.fail_with(StatusCode.RESOURCE_EXHAUSTED, "full", RetryInfo(retry_delay={"seconds": 2}))
    assert cli("generate", "Hi") == (1, "", "tokenwire: RESOURCE_EXHAUSTED: full; try again in 2 s\n")


def test_timeout(cli, server):
    server.hang()
    status, _, stderr = cli("generate", "Hi", "--timeout", "0.05")
    assert status == 1
    assert stderr.startswith("tokenwire: DEADLINE_EXCEEDED: ")


@pytest.mark.parametrize(("flags", "streamed"), [([], b"Hello"), (["--json"], b"")])
def test_ctrl_c_cancels(start, server, flags, streamed):
    server.hang()
    process = start("generate", "Hi", *flags)
    assert server.is_hanging()
    assert process.stdout.read(len(streamed)) == streamed
    process.send_signal(signal.SIGINT)
    assert (process.wait(), process.stderr.read()) == (130, b"")
    assert server.saw_cancel()


def test_a_closed_pipe_cancels_quietly(start, server):
    server.hang()
    server.resume.clear()
    process = start("generate", "Hi")
    assert process.stdout.read(1) == b"H"
    process.stdout.close()
    server.resume.set()
    assert (process.wait(), process.stderr.read()) == (141, b"")
    assert server.saw_cancel()


@pytest.mark.parametrize(
    ("closed", "left"),
    [(">&-", "tokenwire: the reply was cut at token 3 by --max-new-tokens\n"), ("2>&-", "Hello")],
)
def test_with_stdout_or_stderr_closed(server, closed, left):
    server.chunks = [last_chunk("Hello", pb.FINISH_REASON_MAX_TOKENS)]
    script = f'"$0" -m tokenwire generate Hi --address "$1" {closed}'
    result = subprocess.run(
        ["sh", "-c", script, sys.executable, server.address], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, left)


def test_tokenize(cli, server):
    assert cli("tokenize", "-", "--adapter", "sql", piped=b"Hi") == (0, "1 20\n<s>Hi", "")
    assert server.requests == [pb.TokenizeRequest(chat={"messages": [USER]}, adapter="sql")]
    assert json.loads(cli("tokenize", "Hi", "--json")[1]) == {
        "token_ids": [1, 20],
        "rendered_prompt": "<s>Hi",
        "token_bytes": [[60, 115, 62], [72, 105]],
        "token_starts": [],
        "token_ends": [],
    }


def test_info(cli, server):
    server.info.MergeFrom(pb.GetModelInfoResponse(default_sampling={"top_k": 50, "logit_bias": {3: -1}}))
    status, stdout, stderr = cli("info")
    assert (status, stderr) == (0, "")
    lines = {"model: tiny", "has_chat_template: true", "default_sampling:", "  top_k: 50", "  seed: null"}
    assert lines <= set(stdout.splitlines())
    info = json.loads(cli("info", "--json")[1])
    assert (info["model"], info["default_sampling"]["logit_bias"]) == ("tiny", {"3": -1})


def test_info_shows_the_deployment(cli, server):
    server.info = pb.GetModelInfoResponse(
        base_model="org/base",
        quantization="nf4",
        adapters=["chat", "sql"],
        default_output={"echo_prompt": True},
        default_truncation=pb.TRUNCATION_KEEP_END,
        fixed=["sampling.seed"],
    )
    assert set(cli("info")[1].splitlines()) >= {
        "base_model: org/base",
        "quantization: nf4",
        'adapters: ["chat", "sql"]',
        "default_output:",
        "  echo_prompt: true",
        "default_truncation: keep_end",
        'fixed: ["sampling.seed"]',
    }


def test_health(cli, server):
    server.health.set("", HealthCheckResponse.NOT_SERVING)
    server.health.set("liveness", HealthCheckResponse.SERVING)
    assert cli("health") == (1, "NOT_SERVING\n", "")
    assert cli("health", "--liveness", "--json") == (0, '{"status": "SERVING"}\n', "")
