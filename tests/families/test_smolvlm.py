"""A real multimodal checkpoint answers a text chat as transformers does."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.support.reference import Reference
from tests.support.server import Server

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHATS = [
    [("user", "What is the capital of France?")],
    [("system", "Be brief."), ("user", "Name a fruit."), ("assistant", "Apple."), ("user", "Describe it.")],
]


@pytest.fixture(scope="module")
def answers():
    """From content as a list of parts, which is how its processor is given a chat."""
    model = AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, dtype=torch.float32, attn_implementation="eager"
    )
    reference = Reference(SMOLVLM, model)
    return [
        reference.answer(
            {"messages": [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in chat]}
        )
        for chat in CHATS
    ]


def test_it_answers_a_text_chat(answers):
    assert "Paris" in answers[0].text
    with Server(SMOLVLM, "--dtype", "float32") as server:
        for chat, answer in zip(CHATS, answers, strict=True):
            messages = [{"role": role, "content": text} for role, text in chat]
            options = {"temperature": 0, "max_new_tokens": len(answer.token_ids), "top_logprobs": 0}
            answer.check(server.client.generate(messages=messages, **options))
