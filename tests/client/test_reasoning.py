"""A thinking model's replies, in Python and in each command."""

import json
import sys

import pytest

from tests.client.support.fake_server import last_chunk
from tests.client.support.pseudo_terminal import on_terminal
from tokenwire.v1 import inference_pb2 as pb

HI = [{"role": "user", "content": "Hi"}]
THOUGHT = "Let me see\x1b[2J"
ANSWER = pb.Message(role=pb.ROLE_ASSISTANT, content="Yes.", reasoning=THOUGHT)


@pytest.fixture(autouse=True)
def thinking_model(server):
    server.info.supports_thinking = True
    server.chunks = [pb.GenerateStreamResponse(reasoning=THOUGHT[:6]), last_chunk("Yes.")]
    server.chunks[1].reasoning = THOUGHT[6:]
    server.chunks[1].summary.usage.reasoning_tokens = 2


def test_reasoning_is_read_and_goes_back_with_the_message(call, server):
    assert call("info").supports_thinking
    assert [chunk.reasoning for chunk in call("stream", messages=HI)] == [THOUGHT[:6], THOUGHT[6:]]
    reply = call("generate", messages=HI)
    assert (reply.reasoning, reply.text, reply.summary.usage.reasoning_tokens) == (THOUGHT, "Yes.", 2)
    call("generate", messages=[*HI, reply.message, *HI])
    assert server.requests[-1].chat.messages[1] == ANSWER


def test_generate_puts_reasoning_on_stderr_and_its_flags_imply_a_chat(cli, server):
    server.info.has_chat_template = False
    flags = ["--thinking", "--reasoning-effort", "low", "--chat-template-kwargs", '{"a": 1}']
    assert cli("generate", "Hi", *flags) == (0, "Yes.", f"{THOUGHT}\n")
    assert cli("tokenize", "Hi", *flags)[0] == 0
    messages = [{"role": pb.ROLE_USER, "content": "Hi"}]
    chat = pb.Chat(messages=messages, thinking=True, reasoning_effort="low", template_kwargs_json='{"a": 1}')
    assert server.requests == [pb.GenerateRequest(chat=chat), pb.TokenizeRequest(chat=chat)]


def test_a_reply_that_is_cut_while_thinking_names_the_remedy(cli, server):
    server.chunks[1] = last_chunk(finish_reason=pb.FINISH_REASON_MAX_TOKENS)
    server.chunks[1].summary.usage.reasoning_tokens = 3
    assert "before its answer; --max-reasoning-tokens" in cli("generate", "Hi")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--raw", "--no-thinking"], "--thinking needs a chat"),
        (["--continue-final-message"], "tokenwire batch"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(cli, server, flags, message):
    status, _, stderr = cli("generate", "Hi", *flags)
    assert (status, server.requests) == (2, [])
    assert message in stderr


def test_chat_dims_the_thinking_and_sends_it_back(server):
    command = [sys.executable, "-m", "tokenwire", "chat", "--no-history", "--address", server.address]
    with on_terminal(command) as terminal:
        for _ in range(2):
            terminal.expect(">")
            terminal.type("Hi\r")
            for shown in ("Let me see\\x1b[2J\r\n", "Yes.", "(2 of reasoning)"):
                terminal.expect(shown)
    assert b"\x1b[2mLet me\x1b[0m" in terminal.received
    assert server.requests[1].chat.messages[1] == ANSWER


def test_chat_leaves_the_choice_to_the_server_and_its_json_has_the_reasoning(cli, server):
    status, stdout, stderr = cli("chat", "--json", piped=b"Hi")
    assert (status, json.loads(stdout)["reasoning"], stderr) == (0, THOUGHT, "")
    assert not server.requests[0].HasField("output")


def test_batch_applies_a_thinking_column_that_is_kept_too(cli, server, tmp_path):
    assert (
        cli("batch", "-", "-o", tmp_path / "a", "--keep", "thinking", piped=b"prompt,thinking\nHi,no\n")[0]
        == 0
    )
    result = json.loads((tmp_path / "a").read_text().splitlines()[0])
    assert (result["kept"], result["reasoning"]) == ({"thinking": False}, THOUGHT)
    assert server.requests[0].chat.HasField("thinking")
