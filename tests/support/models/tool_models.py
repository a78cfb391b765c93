"""Scripted models that write tool calls, with chat templates in Qwen's form and in Llama 3's.

A scripted model sees only the last token, so each template ends with the last letter of the last message.
That letter picks the script: `ask("call")` is a chat that gets `CITY_CALL`. Use temperature 0.
"""

import json
import re

from tokenizers import AddedToken

from tests.support.models.scripted import _model
from tests.support.models.tokenizers import byte_level, spell

CONTEXT = 2048
OPEN, CLOSE, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Zürich", "東京"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
CLOCK = {"name": "clock", "description": "The time."}
TOOLS = [WEATHER, CLOCK]
# Each is a name and its arguments.
CITY_CALL, CLOCK_CALL = ("weather", {"city": "Zürich"}), ("clock", {})
STRAY_CALL = ("weather", {"town": f"}} {CLOSE} x"})
LONG_CALL = ("weather", {"city": "Zürich", "days": " ".join(map(str, range(100, 150)))})
TEXT, PREAMBLE = "It is sunny.", "Let me look."

CUES = {
    "text": "1",  # TEXT
    "call": "2",  # CITY_CALL
    "preamble": "3",  # PREAMBLE and CITY_CALL in Qwen's form; the python tag and CITY_CALL in Llama's
    "two_calls": "4",  # CLOCK_CALL and CITY_CALL, in Qwen's form only
    "stray_arguments": "5",  # STRAY_CALL
    "unknown_tool": "6",
    "malformed": "7",
    "json_text": "8",
    "long_call": "9",  # LONG_CALL, in Qwen's form only
}

_TURNS = (
    "{{ bos_token }}"
    "{% if tools %}<|turn|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}<|end|>{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n BODY <|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ messages[-1].content[-1:] }}{% endif %}"
)
QWEN_TEMPLATE = _TURNS.replace(
    " BODY ",
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ '\\n' }}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}",
)
# Like Llama 3's own, it takes one call in a message and has no place for text beside it.
LLAMA_TEMPLATE = _TURNS.replace(
    " BODY ",
    "{% if 'tool_calls' not in m %}{{ m.content }}"
    "{% elif m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}"
    "{% else %}{% set f = m.tool_calls[0].function %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% endif %}',
)


def ask(script):
    return [{"role": "user", "content": f"go {CUES[script]}"}]


def tagged(name, arguments):
    return f"{OPEN}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{CLOSE}"


def bare(name, arguments):
    return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)


_BOTH = {"text": TEXT, "json_text": '{"answer": 42}'}
QWEN_REPLIES = _BOTH | {
    "call": tagged(*CITY_CALL),
    "preamble": f"{PREAMBLE}\n{tagged(*CITY_CALL)}",
    "two_calls": f"{tagged(*CLOCK_CALL)}\n{tagged(*CITY_CALL)}",
    "stray_arguments": tagged(*STRAY_CALL),
    "unknown_tool": tagged("launch", {}),
    "malformed": f'{OPEN}\n{{"name": "weather", "arguments": {{city}}}}\n{CLOSE} Sorry.',
    "long_call": tagged(*LONG_CALL),
}
LLAMA_REPLIES = _BOTH | {
    "call": bare(*CITY_CALL),
    "preamble": PYTHON_TAG + bare(*CITY_CALL),
    "stray_arguments": bare(*STRAY_CALL),
    "unknown_tool": bare("launch", {}),
    "malformed": '{"name": "weather", "parameters": {city}} Sorry.',
}


def _cut(text, used):
    """Short pieces that no other script has, since a token has only one successor."""
    pieces, piece = [], ""
    for letter in text:
        piece += letter
        if len(piece) > 2 and piece not in used:
            used.add(piece)
            pieces, piece = [*pieces, piece], ""
    if piece:
        used.add(pieces[-1] + piece)
        pieces[-1] += piece
    return pieces


def save(folder, template, replies, tags, special=False, response_template=None, context=CONTEXT):
    """`replies` that end with the one for "call" share its tokens, and only those have `tags` as tokens."""
    used, call = set(tags), replies["call"]
    any_tag = f"({'|'.join(map(re.escape, tags))})"

    def with_tags(text):
        parts = re.split(any_tag, text)
        return [piece for part in parts for piece in ([part] if part in tags else _cut(part, used))]

    shared = with_tags(call)
    scripts = []
    for name, text in replies.items():
        if name == "preamble":
            pieces = with_tags(text.removesuffix(call)) + shared
        else:
            pieces = shared if name == "call" else _cut(text, used)
        scripts.append([CUES[name], *pieces])
    tokenizer = byte_level([piece for script in scripts for piece in script if piece not in tags], template)
    tokenizer.add_tokens([AddedToken(tag, special=special, normalized=False) for tag in tags])
    chains = [[piece if piece in tags else spell(piece) for piece in script] for script in scripts]
    model = _model(tokenizer, chains, len(tokenizer))
    model.config.max_position_embeddings = context
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if response_template:
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"response_template": response_template}))
    return folder


def save_qwen(folder, special=False):
    """Qwen's tags are added tokens that are not special. Some fine-tunes make them special."""
    return save(folder, QWEN_TEMPLATE, QWEN_REPLIES, [OPEN, CLOSE], special)


def save_llama(folder):
    return save(folder, LLAMA_TEMPLATE, LLAMA_REPLIES, [PYTHON_TAG], special=True)
