"""The tool loop through a real server: over gRPC and HTTP, streamed and whole."""

import json

from tests.http.clients import openai_client, serve
from tests.support.models.positional import save_reciter
from tests.support.templates import Player, source_of
from tests.support.tool_loop import ANSWER, ARGUMENTS, QUESTION, RESULT, TOOLS, Loop


def check_served_loop(folder, template, flags):
    player = Player(source_of(template))
    switch = player.thinking.switch.get(True, {})
    loop = Loop(player.tokenizer, **switch)
    save_reciter(folder, player.tokenizer, [loop.first, loop.second()])
    thinking = player.thinking.supported or None
    with serve(folder, *flags) as server:
        info = server.client.info()
        assert (info.supports_tools, info.supports_thinking) == (True, bool(thinking))
        for ask, on in ((_over_grpc, thinking), (_over_http, switch)):
            for stream, choice in ((False, "required"), (True, "auto")):
                reasoning, text, calls, message = ask(server, [QUESTION], on, stream, choice)
                [(call_id, *call)] = calls
                assert (reasoning, text, call) == (loop.first.thought, "", ["weather", ARGUMENTS])
                messages = [QUESTION, message, {"role": "tool", "tool_call_id": call_id, "content": RESULT}]
                second = loop.second(call_id)
                prompt = server.client.tokenize(messages=messages, tools=TOOLS, thinking=thinking)
                assert list(prompt.token_ids) == second.prompt
                reasoning, text, calls, _ = ask(server, messages, on, stream, "auto")
                assert (reasoning, text.rstrip(), calls) == (second.thought, ANSWER, [])


def _over_grpc(server, messages, thinking, stream, choice):
    options = {"messages": messages, "tools": TOOLS, "tool_choice": choice, "thinking": thinking}
    options |= {"temperature": 0, "separate_reasoning": True, "max_new_tokens": 1000}
    chunks = list(server.client.stream(**options)) if stream else [server.client.generate(**options)]
    calls = [(call.id, call.name, call.arguments) for chunk in chunks for call in chunk.tool_calls]
    reasoning, text = "".join(c.reasoning for c in chunks), "".join(c.text for c in chunks)
    return reasoning, text, calls, _message(reasoning, text, calls) if stream else chunks[0].message


def _over_http(server, messages, switch, stream, choice):
    reply = openai_client(server).chat.completions.create(
        model=server.client.info().model,
        messages=messages,
        tools=[{"type": "function", "function": tool} for tool in TOOLS],
        tool_choice=choice,
        temperature=0,
        max_tokens=1000,
        stream=stream,
        extra_body={"separate_reasoning": True, "chat_template_kwargs": switch},
    )
    parts = [c.delta for chunk in reply for c in chunk.choices] if stream else [reply.choices[0].message]
    calls = [
        (c.id, c.function.name, json.loads(c.function.arguments)) for p in parts for c in p.tool_calls or ()
    ]
    reasoning = "".join(getattr(part, "reasoning_content", None) or "" for part in parts)
    text = "".join(part.content or "" for part in parts)
    return reasoning, text, calls, _message(reasoning, text, calls)


def _message(reasoning, text, calls):
    described = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for call_id, name, arguments in calls
    ]
    return {"role": "assistant", "content": text, "reasoning_content": reasoning, "tool_calls": described}
