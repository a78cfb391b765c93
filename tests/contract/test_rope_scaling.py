"""Ropes whose frequencies change with a sequence's length answer as in transformers."""

from functools import partial

from tests.support.devices import FLAGS, PATHS
from tests.support.models.checkpoints import save_random
from tests.support.models.family_configs import SHORT_CONTEXT, rope
from tests.support.models.reference import NEW_TOKENS, STORY, Reference
from tests.support.server import Server, at_once

GREEDY = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "top_logprobs": 0}


def test_longrope_on_both_sides_of_its_switch_with_shared_prefixes(families, path):
    folder = families["phi4_mini"].folder
    # A token is a byte. Replies end before the switch, cross it, start at it and start after it.
    prompts = [STORY[: SHORT_CONTEXT + offset] for offset in (-30, -NEW_TOKENS, -6, -2, -1, 0, 1, 20)]
    # With a cache, transformers 5.17 forgets the prompt at the switch.
    answers = [Reference(folder).answer({"prompt": prompt}, use_cache=False) for prompt in prompts]
    assert {SHORT_CONTEXT, SHORT_CONTEXT + 1} < {len(answer.prompt_ids) for answer in answers}
    with Server(folder, *PATHS[path]) as server:
        for _ in range(2):  # the second time, the cache has each prefix with both sets of frequencies
            replies = at_once(*(partial(server.client.generate, prompt, **GREEDY) for prompt in prompts))
            for answer, reply in zip(answers, replies, strict=True):
                answer.check(reply)
        server.settle()


def test_dynamic_rope_past_its_trained_length_forgets_earlier_requests(tmp_path):
    save_random(tmp_path, "llama", max_position_embeddings=64, rope_parameters=rope("dynamic", factor=4.0))
    with Server(tmp_path, "--max-context", 256, *FLAGS) as server:
        assert server.client.info().backend == "generate"
        for prompt in (STORY * 2, STORY, STORY[:58]):
            Reference(tmp_path).answer({"prompt": prompt}).check(server.client.generate(prompt, **GREEDY))
