"""The grammars that hold a required, named or strict call to its tool's schema."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tokenwire_server.api.conversation import Chat, Tool, ToolMode
from tokenwire_server.decoding.constraints.grammar import Grammar, literal
from tokenwire_server.decoding.constraints.schema import checked_schema, closed_schema
from tokenwire_server.decoding.tools.arguments import ArgumentRules
from tokenwire_server.decoding.tools.reading import last_tag
from tokenwire_server.decoding.tools.rules import ANY_TEXT, FIELD, Rules
from tokenwire_server.prompts.forms.call_form import CallForm
from tokenwire_server.prompts.forms.probe import TAG
from tokenwire_server.prompts.forms.thinking import Thinking


def callable_tools(chat: Chat) -> Sequence[Tool]:
    return [
        tool for tool in chat.tools if isinstance(chat.tool_choice, ToolMode) or tool.name == chat.tool_choice
    ]


def form_grammar(chat: Chat, form: CallForm, thinking: Thinking, rules: Rules, may_talk: bool) -> Grammar:
    call = rules.one_of(_call(chat, tool, form, rules) for tool in callable_tools(chat))
    several = (
        form.separator is not None and chat.parallel_tool_calls and isinstance(chat.tool_choice, ToolMode)
    )
    closing = form.closing.rstrip()
    more = f"({rules.text(form.separator or '')} {call})*" if several else ""
    calls = f"{call} {more} {rules.text(closing)}"
    if may_talk and not form.stands_alone:
        opened, text = _text_then_opening(form, rules), rules.terminal(ANY_TEXT)
        if not (tag := last_tag(form)):
            return rules.grammar(f"{opened} {calls} | {text}")
        # Where each call has its own tags, the next one is opened as the first was.
        block = f"{call} {rules.text(closing)}" if tag in (form.separator or tag) else calls
        return rules.grammar(f"({opened} {block})* {text}")

    newlines = "" if form.arguments_key else r"/\n{1,2}/?"
    trailer = f"{literal(form.closing[len(closing) :])}?" if closing != form.closing else ""
    body = f"{newlines} {rules.one_of(map(rules.text, _own(form.openings, rules)))} {calls} {trailer}"
    # The answer's channel may come first. It is empty before a forced call, and else a constraint's.
    if thinking.answer_opening and (may_talk or chat.forces_call):
        answer = f"{rules.text(thinking.answer_opening)} {ANY_TEXT if may_talk else ''}"
        body = f"({answer} {rules.text(thinking.closing)})? {body}"
        channel_end = rules.text(rules.pieces(thinking.closing)[0])  # may precede the end token
        return rules.grammar(f"{body} | {answer} {channel_end}?" if may_talk else body)
    first = re.escape(form.openings[0].strip()[0])
    return rules.grammar(rf"{body} | /(?s:\s{{0,8}}[^{first}\s].*)/" if may_talk else body)


def _text_then_opening(form: CallForm, rules: Rules) -> str:
    openings = form.openings if form.inner_closing else form.openings[:1]
    return rules.one_of(_text_then(opening.lstrip(), form, rules) for opening in openings)


def _text_then(opening: str, form: CallForm, rules: Rules) -> str:
    text = rules.terminal(ANY_TEXT)
    tag = found[0] if (found := re.match(TAG, opening)) else form.lead(opening)
    # A lazy rule ends at the first opening tag. Even a special one can be spelt out, as a call.
    ways = [rules.rule(f"{text} {literal(tag)}", "[lazy]")]
    if special := next(filter(rules.is_special, rules.pieces(tag)), None):
        ways.append(f"{text} {rules.text(tag[tag.index(special) :])}")
    return f"{rules.one_of(ways)} {rules.text(opening[len(tag) :])}"


def bare_grammar(chat: Chat, rules: Rules) -> Grammar:
    """The grammar of a BareSyntax. The model has not seen the schema, so extra properties are forbidden."""
    arguments = {tool.name: rules.json(closed_schema(_schema(chat, tool))) for tool in callable_tools(chat)}
    if len(arguments) == 1:
        return rules.grammar(*arguments.values())
    starts = {name: literal(f'{{"name": "{name}", "arguments": ') for name in arguments}
    return rules.grammar(" | ".join(f'{starts[name]} {rule} "}}"' for name, rule in arguments.items()))


def _call(chat: Chat, tool: Tool, form: CallForm, rules: Rules) -> str:
    schema = _schema(chat, tool, form.sorts_keys)
    head = rules.one_of(rules.text(head, tool.name) for head in _own(form.heads, rules))
    if not form.pairs:
        return f"{head} {rules.json(schema)}"
    root = checked_schema(FIELD, schema)
    arguments, may_be_none = ArgumentRules(rules, form.pairs, last_tag(form), root).arguments()
    ways = [f"{head} {arguments}"] if arguments else []
    return rules.one_of([*ways, rules.text(form.pairs.bare_head, tool.name)] if may_be_none else ways)


def _own(spellings: Sequence[str], rules: Rules) -> list[str]:
    """The template's spelling, and each other one whose tags are tokens of this model."""
    return [
        spellings[0],
        *(text for text in spellings[1:] if all(map(rules.is_special, re.findall(TAG, text)))),
    ]


def _schema(chat: Chat, tool: Tool, sorts_keys: bool = False) -> dict[str, Any]:
    """The tool's schema, with keys in the template's order, because the grammar enforces that order."""

    def ordered(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return dict(sorted(items, key=lambda item: item[0].lower()) if sorts_keys else items)

    text = tool.parameters_json_schema if tool.strict or chat.forces_call else "{}"
    return {**json.loads(text, object_pairs_hook=ordered), "type": "object"}
