"""Steps with images go through the kernels without graphs, and the steps after them replay graphs."""

from functools import partial

import pytest

from tests.gpu.support import note_steps
from tests.support.devices import PATHS
from tests.support.models.images import ImageReference, ask, picture, save_image_model, user
from tests.support.server import Server


@pytest.mark.parametrize("name", ["gemma4", "qwen3_vl", "qwen3_5"])
def test_an_image_beside_a_text_gets_transformers_answer(tmp_path, quick_starts, name):
    chats = [[user(picture(0), "What?")], [{"role": "user", "content": "Hi"}]]
    reference = ImageReference.of(name, save_image_model(name, tmp_path))
    answers = [reference.about(chat, 3) for chat in chats]
    with Server(tmp_path, *PATHS["torch"], "--max-running", "2", "--max-context", "96") as server:
        assert server.backend.overlap
        steps = note_steps(server.backend.runner)
        replies, _ = server.together([partial(ask, server.client, chat, 3) for chat in chats])
    for answer, reply in zip(answers, replies, strict=True):
        answer.check(reply)
    assert None in steps
    assert None not in steps[-2:]
