"""A chat template for each form of tool calls, and a schema with each kind of value."""

import json
from functools import cache

from tests.support.templates import Player, source_of
from tests.support.tool_loop import QUESTION, calls_of
from tokenwire_server.api.conversation import Chat, Message, Tool

# One of each way to write arguments, and to tell a call from text.
FORMS = [
    "qwen3",
    "qwen3_6",
    "qwen3_coder_v2",
    "llama3_1",
    "gemma4_v10",
    "gptoss",
    "glm4_7",
    "mistral_medium_3_5",
    "lfm2_2_5",
    "lfm2_2_5_v4",
    "olmo3_instruct",
    "deepseekv4_1_flash",
    "muse_glimmer",
]
SHORT = {"type": "string", "maxLength": 6}
NODE = {
    "type": "object",
    "properties": {
        "id": {"enum": [1, "two", None]},
        "kids": {"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 1},
    },
    "required": ["id"],
    "additionalProperties": False,
}
PROPERTIES = {
    "free": {"type": "string"},
    "unit": {"enum": ["7", "true", "a b", "it's"]},
    "code": {"type": "string", "pattern": r"^[A-Z]{2}\d$"},
    "day": {"type": "string", "format": "date"},
    "count": {"type": "integer", "minimum": 2, "maximum": 9},
    "note": {"anyOf": [SHORT, {"type": "null"}]},
    "flag": {"type": "boolean"},
    "names": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3},
    "tree": {"$ref": "#/$defs/node"},
    "pair": {"type": "array", "prefixItems": [{"const": 1}, {"const": "x"}], "items": False},
}
SCHEMA = {
    "type": "object",
    "properties": {key: value | {"description": "x"} for key, value in PROPERTIES.items()},
    "required": ["unit", "count"],
    "additionalProperties": False,
    "$defs": {"node": NODE},
}


@cache
def player_of(name):
    return Player(source_of(name))


def offering(schema, **options):
    tools = [Tool("f", "x", json.dumps(schema)), Tool("f_more", "x")]
    return Chat([Message(**QUESTION)], tools, **options)


ONE_VALUE = {
    "gemma4_v10": "<|tool_call>call:f{v:%s}<tool_call|>",
    "olmo3_instruct": "<function_calls>f(v=%s)</function_calls>",
    "lfm2_2_5": "<|tool_call_start|>[f(v=%s)]<|tool_call_end|>",
    "lfm2_2_5_v4": "<|tool_call_start|>[f(v=%s)]<|tool_call_end|>",
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=v>\n%s\n</parameter>\n</function>\n</tool_call>",
    "glm4_7": "</think><tool_call>f<arg_key>v</arg_key><arg_value>%s</arg_value></tool_call>",
}
STRING, EITHER = {"type": "string"}, {"type": ["string", "number"]}
STRINGS = {"type": "array", "items": STRING}


def value_read(name, schema, written, **options):
    properties = {"v": schema | {"description": "x"}}
    chat = offering({"properties": properties, "required": ["v"]}, **options)
    player = player_of(name)
    frame = ONE_VALUE[name]
    before, after = (player.ids(text) for text in frame.split("%s"))
    wanted = [*before, *(token for letter in written for token in player.ids(letter)), *after]
    [(_, arguments)] = calls_of(player.reply(chat, player.insisting_on(wanted)))
    return arguments["v"]
