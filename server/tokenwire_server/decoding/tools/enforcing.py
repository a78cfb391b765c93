"""The grammars that hold a required, named or strict call to its tool's schema."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tokenwire_server.api.conversation import Chat, Tool, ToolMode
from tokenwire_server.decoding.constraints.grammar import Grammar, literal
from tokenwire_server.decoding.constraints.schema import checked_schema
from tokenwire_server.decoding.tools.arguments import ArgumentRules
from tokenwire_server.decoding.tools.reading import last_tag
from tokenwire_server.decoding.tools.rules import ANY_TEXT, FIELD, Rules
from tokenwire_server.prompts.call_form import CallForm
from tokenwire_server.prompts.probe import TAG


def needs_grammar(chat: Chat) -> bool:
    return chat.forces_call or any(tool.strict for tool in chat.offered_tools)


def callable_tools(chat: Chat) -> Sequence[Tool]:
    return [
        tool for tool in chat.tools if isinstance(chat.tool_choice, ToolMode) or tool.name == chat.tool_choice
    ]


def form_grammar(chat: Chat, form: CallForm, answer_opening: str, rules: Rules) -> Grammar:
    call = rules.one_of(_call(chat, tool, form, rules) for tool in callable_tools(chat))
    several = (
        form.separator is not None and chat.parallel_tool_calls and isinstance(chat.tool_choice, ToolMode)
    )
    more = f"({rules.text(form.separator or '')} {call})*" if several else ""
    closing = form.closing.rstrip()
    calls = f"{call} {more} {rules.text(closing)}"
    openings = _own(form.openings, rules)
    if chat.forces_call or form.stands_alone:
        newlines = "" if form.arguments_key else r"/\n{1,2}/?"
        trailer = f"{literal(form.closing[len(closing) :])}?" if closing != form.closing else ""
        body = f"{newlines} {rules.one_of(map(rules.text, openings))} {calls} {trailer}"
        if chat.forces_call:
            return rules.grammar(body)
        if answer_opening:
            return rules.grammar(f"{body} | {rules.text(answer_opening)} {ANY_TEXT}")
        first = re.escape(form.openings[0].strip()[0])
        return rules.grammar(rf"{body} | /(?s:\s{{0,8}}[^{first}\s].*)/")

    # A lazy rule ends at the first opening tag. Even a special one can be spelt out, as a call.
    opening = form.openings[0].lstrip()
    tag = found[0] if (found := re.match(TAG, opening)) else form.lead(opening)
    text = rules.terminal(ANY_TEXT)
    opened = [rules.rule(f"{text} {literal(tag)}", "[lazy]")]
    first, *pieces = rules.pieces(tag)
    if pieces or rules.is_special(first):  # then `text` takes what comes before the special token
        special = next(piece for piece in (first, *pieces) if rules.is_special(piece))
        opened.append(f"{text} {rules.text(tag[tag.index(special) :])}")
    rest = f"{rules.one_of(opened)} {rules.text(opening[len(tag) :])}"
    if not last_tag(form):
        return rules.grammar(f"{rest} {calls} | {text}")
    # Where each call has its own tags, the next one is opened as the first was.
    one_by_one = last_tag(form) in (form.separator or last_tag(form))
    return rules.grammar(f"({rest} {f'{call} {rules.text(closing)}' if one_by_one else calls})* {text}")


def bare_grammar(chat: Chat, rules: Rules) -> Grammar:
    """For a BareSyntax."""
    tools = callable_tools(chat)
    if len(tools) == 1:
        return rules.grammar(rules.json(_schema(chat, tools[0])))
    starts = {tool.name: literal(f'{{"name": "{tool.name}", "arguments": ') for tool in tools}
    return rules.grammar(
        " | ".join(f'{starts[tool.name]} {rules.json(_schema(chat, tool))} "}}"' for tool in tools)
    )


def _call(chat: Chat, tool: Tool, form: CallForm, rules: Rules) -> str:
    schema = _schema(chat, tool)
    head = rules.one_of(rules.text(head, tool.name) for head in _own(form.heads, rules))
    if not form.pairs:
        return f"{head} {rules.json(schema)}"
    root = checked_schema(FIELD, schema)
    arguments, may_be_none = ArgumentRules(rules, form.pairs, last_tag(form), root).arguments()
    ways = [f"{head} {arguments}"] if arguments else []
    return rules.one_of(ways + [rules.text(form.pairs.bare_head, tool.name)] * may_be_none)


def _own(spellings: Sequence[str], rules: Rules) -> list[str]:
    """The template's spelling, and each other one whose tags are tokens of this model."""
    return [
        spellings[0],
        *(text for text in spellings[1:] if all(map(rules.is_special, re.findall(TAG, text)))),
    ]


def _schema(chat: Chat, tool: Tool) -> dict[str, Any]:
    schema = json.loads(tool.parameters_json_schema) if tool.strict or chat.forces_call else {}
    return {**schema, "type": "object"}
