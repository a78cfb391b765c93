"""A two-turn tool loop with thinking, as a chat template itself writes it."""

import json
from dataclasses import dataclass

from tests.support.templates import end_ids

QUESTION = {"role": "user", "content": "Rain in Oslo?"}
# It drafts a call, which is not to be made.
THOUGHTS = ('Maybe <tool_call>{"name": "clock", "arguments": {}}</tool_call>? No.', "So it rains.")
RESULT, ANSWER = "4 mm", "Wet."
WHERE = {
    "type": "object",
    "description": "A place.",
    "properties": {
        "near": {"type": "boolean", "description": "Or close to it."},
        "tags": {"type": "array", "items": {"type": "string"}, "description": "Labels."},
    },
    "required": ["near"],
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name."},
        "zip": {"type": "string", "description": "Its code."},
        "days": {"type": "integer", "description": "How many.", "minimum": 1},
        "metric": {"type": "boolean", "description": "Which units."},
        "where": WHERE,
    },
    "required": ["city", "zip"],
}
TOOLS = [
    {"name": "weather", "description": "The forecast.", "parameters": PARAMETERS},
    {"name": "clock", "description": "The time.", "parameters": {"type": "object", "properties": {}}},
]
ARGUMENTS = {
    "city": "Ås, <b>",
    "zip": "75001",
    "days": 3,
    "metric": True,
    "where": {"near": False, "tags": ["a", "7"]},
}
CALL_ID = "abcdefghi"


def calling(*calls, call_id=CALL_ID):
    """An assistant's message in transformers' form. Each call is a name and its arguments."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": call_id, "type": "function", "function": f} for f in functions],
    }


def calls_of(reply):
    return [(call.name, json.loads(call.arguments_json)) for call in reply.tool_calls]


@dataclass
class Turn:
    prompt: list  # transformers' token ids
    text: str  # what the model writes, with its end token
    thought: str  # as much of it as the template shows


class Loop:
    """transformers' side of it. Thinking is switched on, and a thought goes under every key that templates read."""

    def __init__(self, tokenizer, **variables):
        self._tokenizer, self._variables = tokenizer, {"enable_thinking": True} | variables
        self.first = self.turn([QUESTION], calling(("weather", ARGUMENTS)), THOUGHTS[0])

    def second(self, call_id=CALL_ID):
        called = _with_thought(calling(("weather", self.ordered()), call_id=call_id), self.first.thought)
        result = {"role": "tool", "name": "weather", "tool_call_id": call_id, "content": RESULT}
        return self.turn([QUESTION, called, result], {"role": "assistant", "content": ANSWER}, THOUGHTS[1])

    def ordered(self):
        return dict(sorted(ARGUMENTS.items(), key=lambda item: self.first.text.rindex(item[0])))

    def turn(self, messages, reply, thought):
        prompt = self._render(messages, True)
        whole = self._render([*messages, _with_thought(reply, thought)], False)
        if whole.startswith(prompt):
            text = whole[len(prompt) :]
        else:  # the template writes a finished turn in another way, so take what follows the last they share
            prompt_end = next(
                prompt[:n][-12:]
                for n in range(len(prompt), 0, -1)
                if prompt[:n][-24:] in whole[-len(whole) + len(prompt) - 200 :]
            )
            text = whole.rpartition(prompt_end)[2]
        ends = [self._tokenizer.decode(token_id) for token_id in end_ids(self._tokenizer)]
        text += "</s>"
        stop = min(text.index(end) + len(end) for end in ends if end in text)
        return Turn(
            self._tokenizer.encode(prompt, add_special_tokens=False),
            text[:stop],
            thought if thought in text else "",
        )

    def _render(self, messages, add_generation_prompt):
        tools = [{"type": "function", "function": tool} for tool in TOOLS]
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **self._variables,
        )


def _with_thought(message, thought):
    return message | (
        dict.fromkeys(["reasoning_content", "thinking", "reasoning"], thought) if thought else {}
    )
