"""Thinking on every backend. tests/families has the tool loop for each family's template."""

import pytest

from tests.support.devices import PATHS
from tests.support.models.positional import save_reciter
from tests.support.server import Server
from tests.support.templates import source_of, tokenizer_with
from tests.support.tool_loop import QUESTION, Turn

THOUGHT = "<think>\nThey ask.\n</think>\n\n"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    tokenizer = tokenizer_with(source_of("qwen3"))
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, return_dict=False)
    return save_reciter(tmp_path_factory.mktemp("thinker"), tokenizer, [Turn(prompt, f"{THOUGHT}Wet.", "")])


def test_a_thought_is_separated_bounded_and_followed_by_a_constraint(thinker, path):
    # The native runner has no GPT-2, and a job does the same under either runner.
    with Server(thinker, *PATHS["torch" if path == "native" else path]) as server:

        def reply(**options):
            chunks = list(server.client.stream(messages=[QUESTION], temperature=0, **options))
            thought, text = "".join(c.reasoning for c in chunks), "".join(c.text for c in chunks)
            return thought, text, chunks[-1].summary.usage.reasoning_tokens

        assert reply(separate_reasoning=False) == ("", f"{THOUGHT}Wet.", 13)
        assert reply() == reply(stop=["ask", "\n"]) == ("They ask.", "Wet.", 13)
        assert reply(choices=["Dry."])[:2] == ("They ask.", "Dry.")
        assert reply(max_reasoning_tokens=5, choices=["Dry."])[:2] == ("They", "Dry.")
