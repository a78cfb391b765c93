"""For random mixes of generation settings, every path that accepts them gives `generate`'s tokens."""

import random
from functools import partial

import pytest
from transformers import GenerationConfig

from tests.support.devices import PATHS, TINY
from tests.support.models.checkpoints import with_settings
from tests.support.models.reference import STORY, Reference
from tests.support.server import Server, at_once
from tokenwire import InvalidRequestError
from tokenwire_server.api.errors import StartupError

# The second repeats itself, so that n-grams are barred from the start and the native runner drafts.
SOURCES = [{"prompt": "Hello"}, {"prompt": STORY[:20] * 2}]
STARTS = {"decoder_start_token_id": 2, "forced_bos_token_id": 0}


def random_settings(draw, usual):
    """Rules about the model's `usual` tokens, since rules about others would change nothing."""

    def phrases():
        starts = draw.sample(range(len(usual) - 3), 3)
        return [usual[start : start + draw.randint(1, 3)] for start in starts]

    choices = {
        "max_new_tokens": draw.randint(1, 20),
        "min_length": draw.randint(5, 55),
        "min_new_tokens": draw.randint(0, 1),
        "eos_token_id": [1, *draw.sample(usual, 2)],
        "repetition_penalty": draw.choice([0.7, 1.4]),
        "no_repeat_ngram_size": draw.randint(1, 3),
        "encoder_no_repeat_ngram_size": draw.randint(1, 2),
        "bad_words_ids": phrases(),
        "sequence_bias": [[ids, draw.choice([-9.0, 2.0])] for ids in [*phrases(), [usual[1], 77]]],
        "suppress_tokens": draw.sample(usual, 1),
        "begin_suppress_tokens": usual[:2],
        "forced_bos_token_id": 200,
        "forced_eos_token_id": 1,
        "renormalize_logits": True,
        "temperature": 3.0,
    }
    chosen = {name: value for name, value in choices.items() if draw.random() < 0.4}
    return {"bos_token_id": 0, "eos_token_id": 1, "max_length": draw.randint(45, 60), **chosen}


def random_beams(draw):
    return {
        "num_beams": draw.randint(2, 4),
        "length_penalty": draw.choice([-1.0, 1.0, 2.0]),
        "early_stopping": draw.choice([False, True, "never"]),
    }


def check_mix(source_folder, folder, flags, seed, beams):
    draw, reference = random.Random(seed), Reference(source_folder)
    usual = reference.token_ids(SOURCES[seed % 2], max_new_tokens=12, min_new_tokens=12)
    settings = random_settings(draw, usual) | (random_beams(draw) if beams else {})
    with_settings(source_folder, folder, **settings)
    reference.model.generation_config = GenerationConfig.from_pretrained(folder)
    if biases := settings.get("sequence_bias"):  # transformers 5.17 refuses token 0 in the list form
        reference.model.generation_config.sequence_bias = {tuple(ids): bias for ids, bias in biases}
    with Server(folder, *flags) as server:
        replies = at_once(*(partial(server.client.generate, **source) for source in SOURCES))
    for source, reply in zip(SOURCES, replies, strict=True):
        assert list(reply.token_ids) == reference.token_ids(source), settings


@pytest.mark.parametrize("seed", range(8))
def test_a_mix_of_settings_gives_generates_tokens(checkpoints, path, tmp_path, seed):
    check_mix(checkpoints[TINY], tmp_path / "model", PATHS[path], seed, beams=False)


@pytest.mark.parametrize("seed", range(8, 14))
@pytest.mark.parametrize(("name", "beams"), [(TINY, True), ("bart", True), ("bart", False)])
def test_so_do_beams_and_an_encoder_with_no_flags(checkpoints, tmp_path, seed, name, beams):
    check_mix(checkpoints[name], tmp_path / "model", [], seed, beams)


def test_a_request_bars_repeated_ngrams(tiny, tiny_reference):
    options = {"repetition_penalty": 0.3, "max_new_tokens": 24}
    expected = tiny_reference.token_ids(SOURCES[1], no_repeat_ngram_size=2, **options)
    assert expected != tiny_reference.token_ids(SOURCES[1], **options)
    assert list(tiny.client.generate(**SOURCES[1], no_repeat_ngram_size=2, **options).token_ids) == expected


def test_a_request_for_beams_is_searched_or_refused(tiny, tiny_reference, path):
    options = {"num_beams": 3, "length_penalty": 0.5, "max_new_tokens": 12}
    ask = partial(tiny.client.generate, "Hello", **options)
    if path != "generate":
        with pytest.raises(InvalidRequestError, match=r"num_beams: must be 1: .* --backend generate"):
            ask()
        return
    reply, prompt_ids = ask(top_logprobs=1), tiny_reference.encode("Hello")
    expected = tiny_reference.token_ids(SOURCES[0], **options)
    assert list(reply.token_ids) == expected != tiny_reference.answer(SOURCES[0]).token_ids
    logprobs = tiny_reference.logprobs([*prompt_ids, *expected[:-1]])[-12:][range(12), expected]
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(logprobs.tolist(), abs=3e-4)
    for conflict in ({"temperature": 1}, {"regex": "a+"}):
        with pytest.raises(InvalidRequestError, match=f"num_beams: must be 1 with .*{min(conflict)}"):
            ask(**conflict)


def test_saved_beams_choose_the_backend_and_give_way_to_sampling(checkpoints, tiny_reference, tmp_path):
    settings = {"num_beams": 3, "max_new_tokens": 12, "eos_token_id": 1, "forced_eos_token_id": 1}
    folder = with_settings(checkpoints[TINY], tmp_path / "model", **settings)
    with Server(folder) as server:
        assert "not batching, because num_beams is 3" in server.client.info().backend_reason
        ask = partial(server.client.generate, "Hello", seed=1)
        assert ask(temperature=2).token_ids == ask(temperature=2, num_beams=1).token_ids != ask().token_ids
        assert ask(choices=["yes"]).text == "yes"
        assert (ask().token_ids[-1], ask().summary.finish_reason) == (1, "max_tokens")
        stop = next(character for character in ask().text if character.isascii())
        expected = tiny_reference.token_ids(
            SOURCES[0], stop_strings=[stop], tokenizer=tiny_reference.tokenizer, **settings
        )
        assert list(ask(stop=stop).token_ids) == expected
    with Server(with_settings(checkpoints["bart"], tmp_path / "bart", **settings, **STARTS)) as server:
        ask = partial(server.client.generate, "Hello")
        assert ask(stop="s>").token_ids == ask().token_ids  # the forced "<s>" is not in the text
    with pytest.raises(StartupError, match="because num_beams is 3"):
        Server(folder, "--backend", "batching")
