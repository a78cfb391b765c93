"""Settles a chat's template options, from the request and the config file's [defaults] and [fixed]."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenwire_server.api.conversation import Chat
from tokenwire_server.api.errors import InvalidRequestError
from tokenwire_server.api.limits import write_json
from tokenwire_server.prompts.chat.template import ChatTemplate

_VARIABLES, _LEVEL = "template_kwargs_json", "reasoning_effort"
_NAMES = ("thinking", _LEVEL, _VARIABLES, "continue_final_message")


class ChatOptions:
    """Thinking can be switched by its field, by a level or by the template's variable. All mean the same."""

    def __init__(self, defaults: Mapping[str, Any], fixed: Mapping[str, Any], template: ChatTemplate) -> None:
        self._template = template
        self._defaults, self._fixed = self._normalized(defaults), self._normalized(fixed)

    def settle(self, chat: Chat) -> tuple[Chat, list[str]]:
        """The chat with its options filled in, and the fields of it that [fixed] has overridden."""
        asked = self._normalized(
            {name: value for name in _NAMES if (value := getattr(chat, name)) not in (None, "")}
        )
        if chat.thinking and not self._template.thinking.supported:
            raise InvalidRequestError("chat.thinking", "the model's chat template has no thinking")
        layers = (self._defaults, asked, self._fixed)
        values = {name: value for layer in layers for name, value in layer.items()}
        variables = {name: value for layer in layers for name, value in layer.get(_VARIABLES, {}).items()}
        # A level can also come as a variable, and the last layer that has either one decides.
        for layer in layers:
            if _LEVEL in layer or _LEVEL in layer.get(_VARIABLES, {}):
                values[_LEVEL] = layer.get(_LEVEL, "")
        if values.get(_LEVEL):
            variables.pop(_LEVEL, None)
        overridden = [
            f"chat.{name}"
            for name, value in asked.items()
            if (not value.items() <= variables.items() if name == _VARIABLES else value != values[name])
        ]
        last = chat.messages[-1] if chat.messages else None
        can_continue = bool(last and last.role == "assistant" and last.text and not last.tool_calls)
        if chat.continue_final_message and values["continue_final_message"] and not can_continue:
            raise InvalidRequestError(
                "chat.continue_final_message",
                "the last message must be the assistant's, with text and no calls",
            )
        configured = self._defaults.get(_VARIABLES, {}) | self._fixed.get(_VARIABLES, {})
        configured = {name: value for name, value in variables.items() if (name, value) in configured.items()}
        callers = {name: value for name, value in variables.items() if name not in configured}
        settled = replace(
            chat,
            thinking=values.get("thinking"),
            reasoning_effort=values.get("reasoning_effort", "") if values.get("thinking") else "",
            template_kwargs_json=write_json(callers) if callers else "",
            configured_variables=configured,
            continue_final_message=can_continue and values.get("continue_final_message"),
        )
        return settled, overridden

    def _normalized(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options with `thinking` set wherever another of them implies it, and their variables parsed."""
        values, variables = dict(options), json.loads(options.get(_VARIABLES, "{}"))
        self._template.check_variables(variables)
        implied = {values["thinking"]} if "thinking" in values else set()
        if effort := values.pop("reasoning_effort", ""):
            implied.add(effort != "none")
        if effort not in ("", "none"):
            values["reasoning_effort"] = effort
        implied |= {
            on for on, switch in self._template.thinking.switch.items() if switch.items() <= variables.items()
        }
        if len(implied) > 1:
            raise InvalidRequestError("chat.thinking", "is switched both on and off")
        if implied:
            values["thinking"] = implied.pop()
        return values | ({_VARIABLES: variables} if _VARIABLES in options else {})
