"""`/v1/responses` through OpenAI's client, against what gRPC answers."""

import json
from itertools import groupby
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.http.clients import HELLO, RESPONSES, call, openai_client
from tests.support.models.tool_models import CITY_CALL, CLOCK_CALL, CUES, PREAMBLE, TEXT, TOOLS, ask

FUNCTIONS = [{"type": "function", **tool} for tool in TOOLS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(params=["whole", "streamed"])
def create(request):
    """Makes a response. The client reads anything, so its types are asked whether they agree."""

    def create(server, **options):
        with openai_client(server) as client:
            if request.param == "whole":
                response = client.responses.create(model="", **options)
                return type(response).model_validate(response.to_dict())
            events = client.responses.create(model="", stream=True, **options)
            return [EVENT.validate_python(event.to_dict()) for event in events][-1].response

    return create


def calls_of(response):
    return [
        (item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"
    ]


def test_a_response_is_grpcs_chat(llama, create):
    messages = [{"role": "system", "content": "Be kind."}, *HELLO]
    expected = llama.client.generate(messages=messages, max_new_tokens=6, seed=7, temperature=0.9)
    options = {"instructions": "Be kind.", "max_output_tokens": 6, "temperature": 0.9, "store": True}
    response = create(llama, input="Hello", extra_body={"seed": 7}, **options)
    assert (response.output_text, response.tokenwire["seed"], response.store) == (expected.text, 7, False)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (expected.summary.usage.prompt_tokens, 6)


@pytest.mark.parametrize(
    ("script", "options", "text", "calls"),
    [
        ("text", {}, TEXT, []),
        ("preamble", {}, PREAMBLE, [CITY_CALL]),
        ("two_calls", {}, "", [CLOCK_CALL, CITY_CALL]),
        ("text", {"tool_choice": {"type": "function", "name": "clock"}}, "", [CLOCK_CALL]),
    ],
    ids=["text", "preamble", "two_calls", "named"],
)
def test_text_and_calls(qwen, create, script, options, text, calls):
    response = create(qwen, input=ask(script), tools=FUNCTIONS, temperature=0, **options)
    assert (response.status, response.output_text.strip(), calls_of(response)) == ("completed", text, calls)


@pytest.mark.parametrize("script", ["preamble", "two_calls"])
def test_the_output_goes_back_as_one_turn(qwen, create, script, requests):
    output = create(qwen, input=ask(script), tools=FUNCTIONS, temperature=0).output
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": CUES["text"]}
        for item in output
        if item.type == "function_call"
    ]
    assert (
        create(qwen, input=[*ask(script), *output, *results], tools=FUNCTIONS, temperature=0).output_text
        == TEXT
    )
    _, turn, *answers = requests[-1].input.messages
    assert turn.content == (PREAMBLE if script == "preamble" else "")
    assert [made.id for made in turn.tool_calls] == [answer.tool_call_id for answer in answers]


def test_the_events_on_the_wire(qwen):
    body = {"input": ask("preamble"), "tools": FUNCTIONS, "temperature": 0, "stream": True}
    response = call(qwen, RESPONSES, body, {"x-request-id": "a-17"})
    events = response.events
    assert response.text.startswith("event: response.created\ndata: ")
    assert [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "output_item.added"),
        *("function_call_arguments.delta", "function_call_arguments.done", "output_item.done", "completed"),
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta") == PREAMBLE
    done = [(e["output_index"], e["item"]) for e in events if e["type"] == "response.output_item.done"]
    assert (events[-1]["response"]["id"], list(enumerate(events[-1]["response"]["output"]))) == (
        "resp_a-17",
        done,
    )


class Parcel(pydantic.BaseModel):
    city: Literal["Zürich", "東京"]
    fragile: bool


def test_parse_gives_a_pydantic_model_and_its_output_can_be_sent_back(llama):
    options = {"model": "tiny", "text_format": Parcel, "extra_body": {"seed": 5}}
    with openai_client(llama) as client:
        response = client.responses.parse(input="Hello", **options)
        assert isinstance(response.output_parsed, Parcel)
        with client.responses.stream(input="Hello", **options) as events:
            assert events.get_final_response().output_parsed == response.output_parsed
        again = client.responses.parse(input=[*HELLO, *response.output, *HELLO], **options)
    turns = [*HELLO, {"role": "assistant", "content": response.output_text}, *HELLO]
    assert again.usage.input_tokens == len(llama.client.tokenize(messages=turns).token_ids)


def test_an_empty_reply_is_still_a_message(scripted, create):
    (message,) = create(scripted, input="Hi", temperature=0).output
    assert (message.status, message.content[0].text) == ("completed", "")


def test_truncation_auto_drops_the_oldest_turns(scripted, create):
    turns = [{"role": "user", "content": "-" * 200}, {"role": "assistant", "content": "No."}, *HELLO]
    response = create(scripted, input=turns, truncation="auto", max_output_tokens=1)
    assert response.usage.input_tokens == len(scripted.client.tokenize(messages=HELLO).token_ids)


def test_a_failure_after_the_first_event_reaches_the_client(scripted):
    options = {"model": "", "input": "Hi", "stream": True, "extra_body": {"ignore_eos": True}}
    with openai_client(scripted) as client, scripted.steps(hold_at=2, failing=range(3, 9)) as steps:
        events = client.responses.create(**options)
        assert next(events).type == "response.created"
        steps.released.set()
        failed = next(event for event in events if event.type == "response.failed")
        response = EVENT.validate_python(failed.to_dict()).response
        assert (response.status, response.error.code) == ("failed", "server_error")
        with pytest.raises(openai.APIError, match="the server's log has the details"):
            next(events)
