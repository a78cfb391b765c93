"""The tool call formats that the server can both parse and enforce."""

import json
import re
from dataclasses import dataclass
from typing import Any

from tokenwire_server.api.conversation import Chat, Tool, ToolMode
from tokenwire_server.decoding.constraints.grammar import Grammar, literal, schema_part
from tokenwire_server.prompts.vocabulary import Vocabulary


@dataclass(frozen=True)
class CallForm:
    """A format in which a call is a JSON object with the tool's name and arguments, perhaps between tags."""

    arguments_key: str
    region: dict[str, Any]  # the patterns by which transformers' response parser finds a call
    opening: str = ""  # without tags, a reply is either text or one call
    closing: str = ""
    lead: str = ""  # a special token that may come first

    @property
    def parser_field(self) -> dict[str, Any]:
        function = {"name": "{content.name}", "arguments": f"{{content.{self.arguments_key}}}"}
        return {**self.region, "repeats": True, "content": "json", "transform": {"function": function}}

    def is_written_in(self, rendered: str, name: str) -> bool:
        call = rf'{re.escape(self.opening)}\s*\{{\s*"name":\s*"{name}",\s*"{self.arguments_key}":\s*\{{\s*\}}'
        return re.search(call, rendered) is not None

    def grammar(self, chat: Chat, vocabulary: Vocabulary) -> Grammar:
        """The grammar that holds a required, named or strict call to its tool's schema."""
        optional = chat.tool_choice is ToolMode.AUTO
        named = chat.tool_choice if isinstance(chat.tool_choice, str) else None
        tools = [tool for tool in chat.tools if named in (None, tool.name)]
        parts, calls = {}, []
        for index, tool in enumerate(tools):
            parts[f"tool{index}"] = schema_part("chat.tools", _arguments_schema(tool, optional))
            start = literal(f'{{"name": "{tool.name}", "{self.arguments_key}": ')
            calls.append(f'{start} @tool{index} "}}"')
        rules = [f"call: {' | '.join(calls)}", r"TEXT: /(?s:.*)/"]

        def spelled(marker: str) -> str:
            token_id = vocabulary.special_id_of(marker)
            return literal(marker) if token_id is None else f"<[{token_id}]>"

        if not self.opening:
            body = "call" if vocabulary.special_id_of(self.lead) is None else f"{spelled(self.lead)}? call"
            body += r" | /(?s:\s{0,8}[^{\s].*)/" if optional else ""
            return Grammar("chat.tools", body, parts, "\n".join(rules))
        opening = spelled(self.opening)
        rules.append(f'rest: "\\n" call "\\n" {spelled(self.closing)}')
        if optional:
            # A lazy rule ends at the first opening tag. Even a special one can be spelt out, as a call.
            rules.append(f"spelt[lazy]: TEXT {literal(self.opening)}")
            opened = "spelt" if opening == literal(self.opening) else f"(spelt | TEXT {opening})"
            body = f"({opened} rest)* TEXT"
        else:
            more = f'("\\n" {opening} rest)*' if chat.parallel_tool_calls and not named else ""
            body = f"{opening} rest {more}"
        return Grammar("chat.tools", body, parts, "\n".join(rules))


def _arguments_schema(tool: Tool, optional: bool) -> dict[str, Any]:
    schema = json.loads(tool.parameters_json_schema) if tool.strict or not optional else {}
    return {**schema, "type": "object"}


def needs_grammar(chat: Chat) -> bool:
    tools = chat.offered_tools
    return bool(tools) and (chat.tool_choice is not ToolMode.AUTO or any(tool.strict for tool in tools))


# A JSON string never spans lines, so a position is outside all strings if the quotes on its line pair up.
_OUTSIDE_STRINGS = r"""(?<=(?:\A|\n)(?:[^"\\\n]|"(?:[^"\\\n]|\\[^\n])*")*)"""
FORMS = (
    # Qwen 2.5, Qwen 3 and Hermes.
    CallForm(
        "arguments",
        {"open_pattern": r"\s{0,8}<tool_call>", "close_pattern": f"</tool_call>{_OUTSIDE_STRINGS}"},
        opening="<tool_call>",
        closing="</tool_call>",
    ),
    # Llama 3.1 to 3.3.
    CallForm(
        "parameters",
        {"open_pattern": r'\A\s{0,8}(?:<\|\w+\|>)?(?=\{\s{0,8}"(?:name|type|parameters)")'},
        lead="<|python_tag|>",
    ),
)
