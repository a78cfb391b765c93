"""--unknown-fields warn serves the call, and the reply names what was left out."""

import json

import pytest

from tests.http.clients import CHAT, COMPLETIONS, HELLO, RESPONSES, call, prompted, serve
from tests.support.models.scripted import prompt_for

THAI = prompt_for("thai")


@pytest.fixture(scope="module")
def server(checkpoints):
    with serve(checkpoints["scripted"], "--unknown-fields", "warn") as server:
        yield server


def test_the_reply_is_the_same_but_for_the_names(server):
    body = prompted(COMPLETIONS, THAI, temperature=0, seed=1)
    (plain,) = call(server, COMPLETIONS, body).json["choices"]
    (warned,) = call(server, COMPLETIONS, body | {"best_of": 3, "suffix": "", "mood": "calm"}).json["choices"]
    assert warned["tokenwire"].pop("ignored_fields") == ["best_of", "mood"]
    assert (warned, warned["text"]) == (plain, "สวัสดีครับ")


def test_each_kind_of_reply_has_them(server):
    def reply(path, **options):
        return call(server, path, prompted(path, THAI, mood="calm", max_tokens=2, **options))

    holders = [
        reply(CHAT, stream=True).events[-2]["choices"][0],
        reply(RESPONSES).json,
        reply(RESPONSES, stream=True).events[-1]["response"],
        call(server, "/tokenize", {"prompt": "a", "mood": "calm"}).json,
    ]
    assert [holder["tokenwire"]["ignored_fields"] for holder in holders] == [["mood"]] * 4
    for notes in (
        json.loads(reply("/").headers["x-tokenwire"]),
        reply("/generate_stream").events[-1]["tokenwire"],
    ):
        assert notes["ignored_fields"] == ["parameters.mood"]


def test_a_field_of_many_messages_is_named_once(server):
    reply = call(server, "/tokenize", {"messages": [HELLO[0] | {"mood": "calm"}] * 40}).json
    assert reply["tokenwire"]["ignored_fields"] == ["messages[].mood"]


def test_too_many_to_name_and_bad_values_are_still_refused(server):
    def response(count, **more):
        return call(
            server, COMPLETIONS, prompted(COMPLETIONS, THAI, **{f"x{n}": 1 for n in range(count)}, **more)
        )

    assert len(response(32).json["choices"][0]["tokenwire"]["ignored_fields"]) == 32
    assert response(33).message == "body: has more than 32 unsupported fields, which is the limit"
    assert response(1, top_p=2).message.startswith("top_p: must be from 0 to 1")
