"""Steps with images go through the kernels without graphs, and the steps after them replay graphs."""

import pytest

from tests.support.devices import PATHS
from tests.support.images import ImageReference, ask, picture, save_image_model, user
from tests.support.server import Server


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_an_image_gets_transformers_answer(tmp_path, name):
    chat = [user(picture(0), "What?")]
    answer = ImageReference.of(name, save_image_model(name, tmp_path)).about(chat, 3)
    with Server(tmp_path, *PATHS["torch"], "--max-running", "1", "--max-context", "64") as server:
        assert server.backend.runner.graphs
        answer.check(ask(server.client, chat, 3))
