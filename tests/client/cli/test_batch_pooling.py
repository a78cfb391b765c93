"""`tokenwire batch` on classifiers and embedders."""

import json

import pytest
from grpc import StatusCode

from tests.client.cli.test_batch import blame, results
from tests.client.support.fake_server import FakeServer, abort
from tokenwire.v1 import inference_pb2 as pb


class PoolingServer(FakeServer):
    """Labels a text with itself in capitals, and embeds it as its length."""

    def __init__(self):
        super().__init__()
        self.info.task = pb.TASK_CLASSIFY
        self.info.limits.max_inputs = 4

    def Classify(self, request, context):
        self.requests.append(request)
        if any(each.text == "long" for each in request.inputs):
            abort(context, StatusCode.INVALID_ARGUMENT, "too long", blame("inputs[0]"))
        found = [{"label": each.text.upper(), "probabilities": [1], "scores": [2]} for each in request.inputs]
        return pb.ClassifyResponse(classifications=found, labels=[request.adapter])

    def Embed(self, request, context):
        self.requests.append(request)
        if request.prompt_name == "none":
            abort(context, StatusCode.INVALID_ARGUMENT, "no such prompt", blame("prompt_name"))
        found = [{"values": [len(each.text)] * request.dimensions} for each in request.inputs]
        return pb.EmbedResponse(embeddings=found)


@pytest.fixture
def server():
    fake = PoolingServer()
    yield fake
    fake.stop()


@pytest.fixture
def batch(cli, tmp_path):
    def run(rows, *flags):
        out = tmp_path / "out.jsonl"
        out.unlink(missing_ok=True)
        status, _, stderr = cli("batch", "-", "-o", out, *flags, piped=json.dumps(rows).encode())
        return status, stderr, results(out) if out.exists() else None

    return run


def test_rows_share_calls_and_a_bad_one_fails_alone(batch, server):
    rows = [*"abcd", "e", "long", {"prompt": "g", "adapter": "own"}, {"prompt": "h", "top_k": 1}]
    status, stderr, found = batch(rows, "--concurrency", "1")
    assert (status, "row 6: too long" in stderr, "copy it with --keep top_k" in stderr) == (1, True, True)
    assert [each["label"] or each["error_code"] for each in found] == [
        *"ABCDE",
        "INVALID_ARGUMENT",
        "G",
        "BAD_ROW",
    ]
    assert (found[6]["labels"], found[6]["probabilities"], found[6]["scores"]) == (["own"], [1], [2])
    assert found[5].keys() == found[6].keys()
    assert len(server.requests[0].inputs) == 4


def test_a_pair_is_two_texts_or_a_chat_and_its_reply(batch, server):
    asked, reply = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
    rows = [{"prompt": "Q", "answer": "A", "seed": 1}, {"messages": [asked], "answer": "A"}]
    assert batch(rows, "--pair-column", "Answer", "--keep", "seed")[:2] == (0, "")
    assert batch([{"messages": [asked, reply]}])[:2] == (0, "")
    pair, chat, whole = (each for request in server.requests for each in request.inputs)
    assert (pair.pair.first, pair.pair.second, chat) == ("Q", "A", whole)
    assert [message.content for message in chat.chat.messages] == ["Q", "A"]
    assert "give --pair-column completion" in batch([{"prompt": "Q", "completion": "A"}])[1]


def test_an_embedder_and_its_flags(batch, server):
    server.info.task = pb.TASK_EMBED
    status, _, found = batch(["a", "bb"], "--dimensions", "2")
    assert (status, [each["embedding"] for each in found]) == (0, [[1, 1], [2, 2]])
    status, stderr, found = batch(["a", "bb"], "--prompt-name", "none")
    assert (status, stderr.count("\n"), found) == (1, 1, [])
    status, stderr, found = batch(["a"], "--temperature", "0")
    assert (status, "--temperature does not apply" in stderr, found) == (2, True, None)


def test_kept_columns_of_a_chat_leave_a_text_plain(batch, server):
    assert batch([{"prompt": "a", "system": "Be brief", "thinking": True}], "--keep", "*")[0] == 0
    assert [each.text for each in server.requests[0].inputs] == ["a"]


@pytest.mark.parametrize(("name", "role"), [("text", "assistant"), ("answer", "engineer")])
def test_a_reply_in_json_is_scored_as_it_was_written(batch, server, name, role):
    reply = json.dumps({"role": role, "content": "x"})
    assert batch([{"prompt": "Q", name: reply}], "--chat", "--pair-column", name)[:2] == (0, "")
    assert server.requests[0].inputs[0].chat.messages[-1].content == reply


def test_the_note_on_an_unsent_reply_names_the_sample_before_the_gold(batch):
    assert "give --pair-column text" in batch([{"prompt": "Q", "output": "A", "text": "B"}], "--keep", "*")[1]
