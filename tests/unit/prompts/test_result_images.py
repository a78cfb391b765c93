"""An image in a tool's result stays there if the template shows it, and else follows in a user's turn."""

import pytest

from tests.support.templates import source_of, tokenizer_with
from tokenwire_server.api.conversation import Chat, Message, ToolCall
from tokenwire_server.api.image_inputs import Image
from tokenwire_server.prompts.chat.template import ChatTemplate

IMAGE = {"type": "image"}
USERS_ONLY = (
    "{% for m in messages %}<{{ m.role }}>{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}{{ p.text }}"
    "{{ '[picture]' if p.type == 'image' and m.role == 'user' }}{% endfor %}{% endif %}{% endfor %}"
)
CHAT = Chat(
    [
        Message("user", "Look."),
        Message("assistant", "", [ToolCall("a", "see", "{}"), ToolCall("b", "see", "{}")]),
        Message("tool", "", parts=["One.", Image(b"", "field")]),
        Message("tool", "Two."),
    ]
).checked(2**10)


def rendered(source):
    tokenizer = tokenizer_with(source)
    return ChatTemplate(tokenizer, source, tokenizer.special_tokens_map, None).render(CHAT).text


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5_think"])
def test_a_template_that_shows_it_keeps_it_in_the_result(name):
    assert "One.<|vision_start|><|image_pad|><|vision_end|>\n</tool_response>" in rendered(source_of(name))


def test_any_other_has_it_after_all_results():
    assert rendered(USERS_ONLY) == "<user>Look.<assistant>seesee<tool>One.<tool>Two.<user>[picture]"
