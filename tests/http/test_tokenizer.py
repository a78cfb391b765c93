"""The tokenizer's routes, against gRPC's Tokenize."""

import pytest

from tests.http.clients import HELLO, call
from tests.support.models.checkpoints import CONTEXT
from tests.support.models.tool_models import TOOLS

FUNCTIONS = [{"type": "function", "function": tool} for tool in TOOLS]


def tokens(server, **body):
    return call(server, "/tokenize", body).json["tokens"]


def test_a_prompt_with_and_without_its_start_token(llama):
    expected = list(llama.client.tokenize("Hé").token_ids)
    assert call(llama, "/tokenize", {"model": "tiny", "prompt": "Hé", "return_token_strs": True}).json == {
        "count": 4,
        "max_model_len": CONTEXT,
        "tokens": expected,
        "token_strs": ["<s>", "H", "\ufffd", "\ufffd"],
    }
    assert tokens(llama, prompt="Hé", add_special_tokens=False) == expected[1:]
    assert call(llama, "/detokenize", {"tokens": expected}).json == {"prompt": "<s>Hé"}


def test_a_chat_is_the_prompt_that_a_chat_completion_gets(qwen):
    body = {"messages": HELLO, "tools": FUNCTIONS}
    reply = call(qwen, "/v1/chat/completions", body | {"max_tokens": 1, "return_token_ids": True}).json
    assert tokens(qwen, **body) == reply["prompt_token_ids"] != tokens(qwen, messages=HELLO)


def test_nothing_has_no_tokens(llama):
    assert tokens(llama, prompt="", add_special_tokens=False) == []
    assert call(llama, "/detokenize", {"tokens": []}).json == {"prompt": ""}


def test_the_end_token_that_info_names_is_one_token(llama):
    info = call(llama, "/tokenizer_info").json
    assert (info["bos_token"], info["pad_token"], info["model_max_length"]) == ("<s>", None, CONTEXT)
    assert tokens(llama, prompt=info["eos_token"], add_special_tokens=False) == [1]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/tokenize", {}, 400, "prompt: is required"),
        ("/tokenize", {"prompt": "a", "model": "b"}, 404, "there is no model 'b'"),
        (
            "/tokenize",
            {"prompt": "a" * 2**18 + "a", "add_special_tokens": False},
            400,
            "prompt: has 262145 bytes",
        ),
        ("/tokenize", {"messages": []}, 400, "messages: is empty"),
        ("/tokenize", {"messages": HELLO, "prompt": "a"}, 400, "prompt: is not supported"),
        ("/detokenize", {"tokens": [2**70]}, 400, f"tokens: token id {2**70} is not in"),
        ("/detokenize", {"tokens": [9] * (2**16 + 1)}, 400, "tokens: has 65537 ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(llama, path, body, status, message):
    response = call(llama, path, body)
    assert (response.status, response.json["error"]["message"][: len(message)]) == (status, message)


def test_a_long_list_of_tokens_comes_whole(llama):
    prompt = "Hé, there. " * 300
    assert tokens(llama, prompt=prompt) == list(llama.client.tokenize(prompt).token_ids)
