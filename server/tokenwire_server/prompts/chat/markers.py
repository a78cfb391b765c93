"""Finds the parts of a chat that a template would drop, since templates skip what they do not expect."""

import re
from dataclasses import replace

from tokenwire_server.api.conversation import Chat, Message
from tokenwire_server.api.errors import InvalidRequestError

MARKER = re.compile(r"tokenwire\d+marker")


class Markers:
    """Unique strings that stand in for a chat's texts. Real text could occur in the template by chance."""

    def __init__(self, may_drop_preamble: bool) -> None:
        """A preamble is the text beside a call."""
        self._may_drop_preamble = may_drop_preamble
        self._meanings: dict[str, tuple[str, str]] = {}

    def new(self, field: str, meaning: str) -> str:
        marker = f"tokenwire{len(self._meanings)}marker"
        self._meanings[marker] = field, meaning
        return marker

    def probe(self, chat: Chat) -> Chat:
        tools = [replace(tool, name=self.new("chat.tools", "the tools")) for tool in chat.offered_tools]
        return replace(chat, tools=tools, messages=[self._probe_message(m) for m in chat.messages])

    def check_all_in(self, text: str) -> None:
        shown = set(MARKER.findall(text))
        for marker, (field, meaning) in self._meanings.items():
            if marker not in shown:
                raise InvalidRequestError(field, f"the model's chat template would leave out {meaning}")

    def _probe_message(self, message: Message) -> Message:
        def stand_in(text: str) -> str:
            if not message.tool_calls:
                meaning = "the text beside an image" if has_images else f"a {message.role} message"
                return self.new("chat.messages", meaning)
            return text.strip() and (
                "x" if self._may_drop_preamble else self.new("chat.messages", "the text beside a tool call")
            )

        has_images = bool(message.images)
        return replace(
            message,
            reasoning=message.reasoning and "x",
            tool_calls=[
                replace(c, name=self.new("chat.messages", "a tool call")) for c in message.tool_calls
            ],
            content="" if message.parts else stand_in(message.content),
            parts=[stand_in(part) if isinstance(part, str) else part for part in message.parts],
        )
