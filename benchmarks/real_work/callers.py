"""Sends a task's requests to tokenwire or to llama.cpp: greedy, streamed, and with the task's constraint."""

import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import tokenwire
from benchmarks.harness.systems import post_for_events
from benchmarks.real_work.tasks.task import Example, Task
from benchmarks.real_work.tasks.tool_calls import call_text

# Holds any prompt with its reply.
CONTEXT_TOKENS = 768


@dataclass(frozen=True)
class Reply:
    text: str  # a tool call is written as in the training examples
    prompt_tokens: int
    output_tokens: int
    token_ids: tuple[int, ...] = ()  # from tokenwire only
    logprobs: tuple[tokenwire.TokenLogprob, ...] = ()


@dataclass(frozen=True)
class Turn:
    """One system's part of a round."""

    replies: list[Reply]
    seconds: float


Ask = Callable[[Example], Reply]


def take_turn(ask: Ask, examples: Sequence[Example], callers: int) -> Turn:
    """A closed loop: each caller takes the next example when its reply ends."""
    started = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        return Turn(list(pool.map(ask, examples)), time.perf_counter() - started)


def _tool_fields(task: Task) -> dict[str, Any]:
    return (
        {"tools": task.tools, "tool_choice": "required", "parallel_tool_calls": False} if task.tools else {}
    )


def ask_tokenwire(client: tokenwire.Client, task: Task, example: Example, **options: Any) -> Reply:
    stream = client.stream(
        messages=task.messages(example),
        temperature=0,
        repetition_penalty=task.repetition_penalty,
        max_new_tokens=task.max_new_tokens,
        json_schema=task.schema,
        **_tool_fields(task),
        **options,
    )
    chunks = list(stream)
    calls = [call_text(call.name, call.arguments) for chunk in chunks for call in chunk.tool_calls]
    summary = chunks[-1].summary
    assert summary is not None
    return Reply(
        "".join([*(chunk.text for chunk in chunks), *calls]),
        summary.usage.prompt_tokens,
        summary.usage.completion_tokens,
        tuple(token_id for chunk in chunks for token_id in chunk.token_ids),
        tuple(logprob for chunk in chunks for logprob in chunk.logprobs),
    )


def llama_cpp_events(url: str, task: Task, example: Example, **overrides: Any) -> list[Any]:
    body = {
        "messages": task.messages(example),
        "temperature": 0,
        "top_k": 1,  # spares its other samplers the 40 candidates that they get by default
        "repeat_penalty": task.repetition_penalty,
        "repeat_last_n": CONTEXT_TOKENS,  # the whole context, as in transformers
        "max_tokens": task.max_new_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
        **_tool_fields(task),
    }
    if task.schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": task.schema}}
    events = list(post_for_events(f"{url}/v1/chat/completions", body | overrides))
    if "error" in events[-1]:
        raise SystemExit(f"llama.cpp failed on {example.text!r}: {events[-1]['error']}")
    return events


def ask_llama_cpp(url: str, task: Task, example: Example) -> Reply:
    events = llama_cpp_events(url, task, example)
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    text = "".join(delta.get("content") or "" for delta in deltas)
    if parts := [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]:
        name, arguments = ("".join(part.get(key, "") for part in parts) for key in ("name", "arguments"))
        text += call_text(name, json.loads(arguments))
    usage = events[-1]["usage"]
    return Reply(text, usage["prompt_tokens"], usage["completion_tokens"])
