"""Renders a chat with its reply, so that the reply follows the prompt that generating would send.

Some templates write the earlier turns in another way once a reply follows them. Mistral's puts the system
text into the last message only if that is the user's, and gpt-oss's drops the thoughts before its calls.
"""

import secrets
from collections.abc import Callable
from dataclasses import replace

from tokenwire_server.api.conversation import Chat
from tokenwire_server.prompts.chat.markers import MARKER
from tokenwire_server.prompts.chat.template import Rendered
from tokenwire_server.prompts.forms.probe import shared_start


def render_answered(render: Callable[[Chat], Rendered], chat: Chat) -> Rendered:
    """The chat's last message is the reply."""
    whole, prompt = render(chat), render(_asked(chat))
    last = max((n for n, message in enumerate(chat.messages[:-1]) if message.role != "system"), default=None)
    if last is None or whole.text.startswith(prompt.text):
        return whole
    # A word in place of the prompt's last text shows where the reply's turn begins in both renderings.
    anchor, messages = f"tokenwire{secrets.token_hex(8)}", list(chat.messages)
    messages[last] = messages[last].with_parts([anchor])
    anchored = replace(chat, messages=messages)
    asked, answered = render(_asked(anchored)).text, render(anchored).text
    if anchor not in asked or anchor not in answered:
        return whole
    return Rendered(
        _continued(prompt.text, anchor, asked, answered),
        _continued(prompt.frame, MARKER.findall(prompt.frame)[-1], prompt.frame, whole.frame),
    )


def _asked(chat: Chat) -> Chat:
    return replace(chat, messages=chat.messages[:-1], continue_final_message=False, is_finished=False)


def _continued(prompt: str, anchor: str, asked: str, answered: str) -> str:
    """The prompt, with what `answered` has after the anchor in place of what `asked` has there."""
    opening, turn = (text.rpartition(anchor)[2] for text in (asked, answered))
    shared = len(shared_start(opening, turn))
    return prompt.removesuffix(opening[shared:]) + turn[shared:]
