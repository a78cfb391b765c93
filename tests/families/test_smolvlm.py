"""A real multimodal checkpoint answers as transformers does, about text and about a picture."""

from io import BytesIO

import PIL.Image
import pytest
import torch
from PIL import ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.models.images import ImageReference, ask, user
from tests.support.models.reference import Reference
from tests.support.server import Server

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHATS = [
    [("user", "What is the capital of France?")],
    [("system", "Be brief."), ("user", "Name a fruit."), ("assistant", "Apple."), ("user", "Describe it.")],
]


@pytest.fixture(scope="module")
def model():
    return AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)


@pytest.fixture(scope="module")
def server():
    with Server(SMOLVLM, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="module")
def answers(model):
    """From content as a list of parts, which is how its processor is given a chat."""
    reference = Reference(SMOLVLM, model)
    return [
        reference.answer(
            {"messages": [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in chat]}
        )
        for chat in CHATS
    ]


def test_it_answers_a_text_chat(answers, server):
    assert "Paris" in answers[0].text
    for chat, answer in zip(CHATS, answers, strict=True):
        messages = [{"role": role, "content": text} for role, text in chat]
        answer.check(ask(server.client, messages, len(answer.token_ids)))


def test_it_describes_a_picture(model, server):
    picture, file = PIL.Image.new("RGB", (800, 200), "white"), BytesIO()  # wide, for few tiles
    ImageDraw.Draw(picture).ellipse((320, 20, 480, 180), "red")
    picture.save(file, "PNG")
    chat = [user(file.getvalue(), "Describe this picture.")]
    answer = ImageReference(SMOLVLM, model, AutoProcessor.from_pretrained(SMOLVLM)).about(chat, 20)
    assert "red" in answer.text
    answer.check(ask(server.client, chat, len(answer.token_ids)))
