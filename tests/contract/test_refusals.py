"""Bad input gets an error that names its cause, and harms no other request."""

from math import inf, nan

import grpc
import pytest

from tests.support.models.scripted import CONTEXT, prompt_for
from tokenwire import InvalidRequestError
from tokenwire.v1 import inference_pb2 as pb

MESSAGE = {"role": "user", "content": "a"}
REFUSED = [
    ({"temperature": nan}, "sampling.temperature", "from 0 to 100, got nan"),
    ({"temperature": -1}, "sampling.temperature", "from 0 to 100, got -1"),
    ({"temperature": inf}, "sampling.temperature", "got inf"),
    ({"top_p": 1.5}, "sampling.top_p", "from 0 to 1, got 1.5"),
    ({"min_p": -0.1}, "sampling.min_p", "from 0 to 1"),
    ({"top_k": -1}, "sampling.top_k", "at least 0, got -1"),
    ({"max_new_tokens": 0}, "sampling.max_new_tokens", "at least 1, got 0"),
    ({"max_new_tokens": 3, "min_new_tokens": 4}, "sampling.min_new_tokens", "4 is more than max_new_tokens"),
    ({"min_new_tokens": CONTEXT}, "sampling.min_new_tokens", "the 94 tokens that the context has left"),
    ({"repetition_penalty": 0}, "sampling.repetition_penalty", "from 0.01 to 100"),
    ({"presence_penalty": 3}, "sampling.presence_penalty", "from -2 to 2"),
    ({"frequency_penalty": nan}, "sampling.frequency_penalty", "got nan"),
    ({"logit_bias": {5: nan}}, "sampling.logit_bias[5]", "from -100 to 100"),
    ({"logit_bias": {-1: 1}}, "sampling.logit_bias", "token id -1 is not in"),
    (
        {"logit_bias": dict.fromkeys(range(4097), 1)},
        "sampling.logit_bias",
        "4097 entries, and the limit is 4096",
    ),
    ({"stop": ["a", ""]}, "sampling.stop[1]", "must not be empty"),
    ({"stop": ["é" * 129]}, "sampling.stop[0]", "258 bytes, and the limit is 256"),
    ({"stop": ["a"] * 65}, "sampling.stop", "65 entries, and the limit is 64"),
    ({"stop_token_ids": [9999]}, "sampling.stop_token_ids", "token id 9999 is not in"),
    ({"stop_token_ids": [1] * 1025}, "sampling.stop_token_ids", "the limit is 1024"),
    ({"top_logprobs": 21}, "output.top_logprobs", "from 0 to 20, got 21"),
    ({"request_id": "x" * 257}, "request_id", "the limit is 256"),
    ({"adapter": "x" * 257}, "adapter", "the limit is 256"),
    ({"cache_salt": "x" * 257}, "cache_salt", "the limit is 256"),
    ({"prompt": ""}, "prompt", "has 0 tokens"),
    ({"token_ids": []}, "token_ids", "has 0 tokens"),
    ({"messages": []}, "chat", "has 0 tokens"),
    ({"token_ids": [5, 9999]}, "token_ids", r"token id 9999 is not in the model's vocabulary of \d+ tokens"),
    ({"token_ids": [-1]}, "token_ids", "token id -1 is not in"),
    ({"prompt": "a" * (CONTEXT - 1)}, "prompt", "has 96 tokens, and the context of 96 takes at most 95"),
    ({"prompt": "a" * 3 * 2**20}, "prompt", "3145728 bytes, and the limit is 262144"),
    ({"messages": [{"role": "user", "content": "a" * 2**17}] * 3}, "chat", "the limit is 262144"),
    ({"messages": [MESSAGE] * 4097}, "chat.messages", "4097 messages, and the limit is 4096"),
    ({"token_ids": [5] * 65537, "truncation": "keep_end"}, "token_ids", "the limit is 65536"),
]


def test_bad_requests_are_refused_by_field_while_a_stream_goes_on(scripted):
    with scripted.steps(hold_at=3) as steps:
        stream = scripted.client.stream(prompt_for("thai"))
        steps.wait_until_held()
        for options, field, cause in REFUSED:
            if not options.keys() & {"prompt", "messages", "token_ids"}:
                options = {"prompt": "a", **options}
            for call in (scripted.client.generate, lambda **given: list(scripted.client.stream(**given))):
                with pytest.raises(InvalidRequestError, match=cause) as caught:
                    call(**options)
                assert caught.value.field == field
    assert "".join(chunk.text for chunk in stream) == "สวัสดีครับ"


def test_a_spare_embedding_row_is_not_a_token(scripted):
    with pytest.raises(InvalidRequestError, match="not in the model's vocabulary"):
        scripted.client.generate(token_ids=[scripted.client.info().vocab_size])


def with_unknown_field(message):
    message.MergeFromString(b"\xf8\x07\x01")  # field 127
    return message


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (pb.GenerateRequest(), "input: set one of"),
        (pb.GenerateRequest(chat={"messages": [{"content": "a"}]}), "chat.messages[0].role: must be"),
        (pb.GenerateRequest(chat={"messages": [{"role": 99}]}), "got 99"),
        (pb.GenerateRequest(prompt="a", truncation=99), "truncation: 99 is not a known value"),
        (with_unknown_field(pb.GenerateRequest(prompt="a")), "does not know"),
        (pb.GenerateRequest(prompt="a", sampling=with_unknown_field(pb.SamplingParams())), "does not know"),
    ],
    ids=["no input", "no role", "newer role", "newer truncation", "newer field", "newer nested field"],
)
def test_what_only_raw_stubs_can_send_is_refused(scripted, message, cause):
    with pytest.raises(grpc.RpcError) as caught:
        scripted.stub.Generate(message)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert cause in caught.value.details()
