"""Tool calls through both clients, and their results on the way back."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.http.clients import hub_client, openai_client
from tests.support.models.tool_models import CITY_CALL, CLOCK_CALL, CUES, PREAMBLE, TEXT, TOOLS, ask, tagged

FUNCTIONS = [{"type": "function", "function": tool} for tool in TOOLS]
OPTIONS = {"model": "tgi", "tools": FUNCTIONS, "temperature": 0, "max_tokens": 200}


@pytest.fixture(scope="module")
def completions(qwen):
    with openai_client(qwen) as client:
        yield client.chat.completions


@pytest.fixture(params=["openai", "openai_streamed", "hub"])
def create(request, qwen, completions):
    def streamed(**options):
        # The helper takes only strict tools, so the events are put together without it.
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for part in completions.create(stream=True, **options):
            state.handle_chunk(part)
        return state.get_final_completion()

    ways = {
        "openai": completions.create,
        "openai_streamed": streamed,
        "hub": hub_client(qwen).chat_completion,
    }
    return lambda messages, **options: ways[request.param](messages=messages, **OPTIONS | options)


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


@pytest.mark.parametrize(
    ("script", "options", "text", "calls"),
    [
        ("text", {}, TEXT, []),
        ("call", {}, "", [CITY_CALL]),
        ("preamble", {}, PREAMBLE, [CITY_CALL]),
        ("two_calls", {}, "", [CLOCK_CALL, CITY_CALL]),
        ("call", {"tool_choice": "none"}, tagged(*CITY_CALL), []),
    ],
    ids=["text", "call", "preamble", "two_calls", "none"],
)
def test_text_and_calls(create, script, options, text, calls):
    (choice,) = create(ask(script), **options).choices
    assert ((choice.message.content or "").strip(), calls_of(choice.message)) == (text, calls)
    assert choice.finish_reason == ("tool_calls" if calls else "stop")


def test_the_message_goes_back_as_it_came_with_its_results(qwen, create, monkeypatch):
    message = create(ask("two_calls")).choices[0].message
    clock, weather = message.tool_calls
    assert clock.id != weather.id
    results = [
        {"role": "tool", "tool_call_id": clock.id, "name": "clock", "content": "noon"},
        {"role": "tool", "tool_call_id": weather.id, "content": f"sun {CUES['text']}"},
    ]
    jobs, submit = [], qwen.backend.submit
    monkeypatch.setattr(qwen.backend, "submit", lambda job: (jobs.append(job), submit(job)))
    assert create([*ask("two_calls"), message, *results]).choices[0].message.content == TEXT
    prompt = qwen.client.tokenize(token_ids=jobs[0].request.prompt_ids).rendered_prompt
    assert (
        f"{tagged(*CLOCK_CALL)}\n{tagged(*CITY_CALL)}<|end|><|turn|>tool\nnoon<|end|><|turn|>tool\nsun"
        in prompt
    )


def test_a_named_tool_is_enforced(create):
    named = {"type": "function", "function": {"name": "clock"}}
    assert calls_of(create(ask("text"), tool_choice=named).choices[0].message) == [CLOCK_CALL]


def test_one_required_call(completions):
    for script in ("text", "two_calls"):
        reply = completions.create(
            messages=ask(script), tool_choice="required", parallel_tool_calls=False, **OPTIONS
        )
        assert len(calls_of(reply.choices[0].message)) == 1


class Weather(pydantic.BaseModel):
    city: Literal["Zürich", "東京"]


def test_a_pydantic_tool_is_parsed_and_its_call_can_be_sent_back(completions):
    options = OPTIONS | {"tools": [openai.pydantic_function_tool(Weather, name="weather")]}
    with completions.stream(messages=ask("call"), **options) as events:
        streamed = events.get_final_completion()
    for reply in (completions.parse(messages=ask("call"), **options), streamed):
        message = reply.choices[0].message
        (call,) = message.tool_calls
        assert call.function.parsed_arguments == Weather(city="Zürich")
        result = {"role": "tool", "tool_call_id": call.id, "content": CUES["text"]}
        answer = completions.parse(messages=[*ask("call"), message, result], **options)
        assert answer.choices[0].message.content == TEXT
