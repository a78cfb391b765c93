"""Tiny encoder-decoder models on the batching engine, through a socket, against transformers and peft."""

import random
from functools import partial

import pytest

from tests.support.models.checkpoints import BART, T5, save_random, with_settings
from tests.support.models.reference import INPUTS, STORY, Reference
from tests.support.server import Server, at_once, wait_until
from tokenwire import InternalError, InvalidRequestError
from tokenwire_server.models import encoder_decoder, gpu
from tokenwire_server.runners.torch.encoder_decoder import attention, linear

SOURCES = INPUTS[:4]
BART_LIKE = BART | {"forced_eos_token_id": None, "pad_token_id": 2, "decoder_start_token_id": 2}
FAMILIES = {
    "t5": T5 | {"relative_attention_max_distance": 20},
    "mt5": T5,
    "bart": BART_LIKE | {"decoder_attention_heads": 2},
    "mbart": BART_LIKE | {"scale_embedding": True},
    "marian": BART_LIKE | {"activation_function": "swish", "decoder_vocab_size": 260},
    "pegasus": BART_LIKE | {"activation_function": "relu"},
}
T5_TOKEN_BYTES = 2 * 2 * 4 * 8 * 4  # layers, keys and values, heads, head size, float32


@pytest.fixture(scope="module")
def t5(checkpoints):
    with Server(checkpoints["t5"]) as server:
        yield server


@pytest.fixture(scope="module")
def reference(checkpoints):
    return Reference(checkpoints["t5"])


def check_answers(server, reference):
    ask = partial(server.client.generate, max_new_tokens=12, top_logprobs=0)
    replies, steps = server.together([partial(ask, **source) for source in SOURCES])
    for source, reply in zip(SOURCES, replies, strict=True):
        reference.answer(source).check(reply)
    return steps


@pytest.mark.parametrize("model_type", encoder_decoder.FAMILIES)
def test_callers_of_each_family_share_their_steps(tmp_path, model_type):
    save_random(tmp_path, model_type, **FAMILIES[model_type])
    with Server(tmp_path, "--backend", "batching") as server:
        assert check_answers(server, Reference(tmp_path)) < 16


def test_so_they_do_on_plain_products_and_in_small_groups(checkpoints, reference, monkeypatch):
    monkeypatch.setattr(linear.onednn, "can_pack", lambda weight: False)
    monkeypatch.setattr(attention, "_CPU_GROUP_BYTES", 2**14)
    with Server(checkpoints["t5"], "--backend", "batching") as server:
        check_answers(server, reference)


def test_so_they_do_on_a_cpu_that_is_taken_for_a_gpu(checkpoints, reference, monkeypatch):
    monkeypatch.setattr(gpu, "is_gpu", lambda device: True)
    monkeypatch.setattr(gpu, "free_bytes", lambda device: 2**24)
    with Server(checkpoints["t5"], "--backend", "batching", "--max-running", 4) as server:
        check_answers(server, reference)


@pytest.mark.parametrize("flags", [("--dtype", "bfloat16"), ("--dtype", "float16"), ("--quantize", "nf4")])
def test_other_precisions_pass_the_comparison(checkpoints, flags):
    with Server(checkpoints["t5"], *flags) as server:
        assert server.client.info().backend == "batching", server.client.info().backend_reason


def test_generate_serves_a_model_that_fails_the_comparison(checkpoints, reference, monkeypatch):
    monkeypatch.setattr(attention.DistanceBias, "__bool__", lambda self: False, raising=False)
    with Server(checkpoints["t5"]) as server:
        assert "its logits differ from transformers'" in server.client.info().backend_reason
        check_answers(server, reference)


def test_each_request_keeps_its_own_settings(t5, checkpoints):
    requests = [
        {"temperature": 1.5, "top_p": 0.9, "seed": 1},
        {"temperature": 1, "seed": 2, "presence_penalty": 1},
        {"regex": "[a-f]{5}"},
        {"num_beams": 3, "top_logprobs": 2},
        {"num_beams": 2, "repetition_penalty": 2},
    ]

    def calls(server):
        return [partial(server.client.generate, "Hello", max_new_tokens=10, **own) for own in requests]

    with Server(checkpoints["t5"], "--backend", "generate") as plain:
        for reply, expected in zip(t5.together(calls(t5))[0], at_once(*calls(plain)), strict=True):
            assert reply.token_ids == expected.token_ids
            logprobs = [entry.logprob for entry in expected.logprobs]
            assert [entry.logprob for entry in reply.logprobs] == pytest.approx(logprobs, abs=3e-4)


def test_a_late_caller_joins_the_steps_of_a_running_search(t5):
    with t5.steps(hold_at=3) as steps:

        def late():
            steps.wait_until_held()
            t5.client.generate("Hi", max_new_tokens=2)

        early = partial(t5.client.generate, "Hello", num_beams=4, max_new_tokens=20, ignore_eos=True)
        at_once(early, late, lambda: t5.release_after(steps, 2))
    assert steps.count == 20


@pytest.mark.parametrize("seed", range(6))
def test_beams_give_generates_tokens(checkpoints, tmp_path, seed):
    draw, folder = random.Random(seed), checkpoints[("t5", "bart")[seed % 2]]
    usual = Reference(folder).token_ids(SOURCES[0], max_new_tokens=24, repetition_penalty=2.0)
    saved = {"decoder_start_token_id": 2, "eos_token_id": [1, *draw.sample(usual, 1 + seed // 2)]}
    saved |= [{"forced_eos_token_id": 1, "forced_bos_token_id": 0}, {"renormalize_logits": True}, {}][
        seed % 3
    ]
    saved |= {"early_stopping": "never"} if seed > 3 else {}
    reference = Reference(folder := with_settings(folder, tmp_path / "model", **saved))
    cases = [
        {
            "num_beams": draw.choice([2, 3, 4, 7]),
            "max_new_tokens": draw.choice([1, 2, 9, 16, 24]),
            "min_new_tokens": draw.randint(0, 1),
            "length_penalty": draw.choice([-1.0, 0.0, 0.6, 1.0, 2.0]),
            "no_repeat_ngram_size": draw.choice([0, 2, 3]),
            "repetition_penalty": draw.choice([1.0, 1.5]),
            **({"early_stopping": True} if draw.random() < 0.4 else {}),
        }
        for _ in range(8)
    ]
    pairs = [(draw.choice(SOURCES), case) for case in cases]
    with Server(folder, "--backend", "batching") as server:
        replies = at_once(*(partial(server.client.generate, **source, **case) for source, case in pairs))
    for (source, case), reply in zip(pairs, replies, strict=True):
        assert list(reply.token_ids) == reference.token_ids(source, **case), (saved, case)


def test_a_stop_string_ends_a_beam(t5, reference):
    options = {"num_beams": 3, "max_new_tokens": 16, "no_repeat_ngram_size": 1}
    whole = t5.client.generate("Hello", **options)
    stop = [character for character in whole.text if character.isascii() and character.isprintable()][1]
    expected = reference.token_ids(SOURCES[0], stop_strings=[stop], tokenizer=reference.tokenizer, **options)
    assert (
        list(t5.client.generate("Hello", stop=stop, **options).token_ids) == expected != list(whole.token_ids)
    )


def test_a_small_cache_preempts_searches_and_refuses_one_that_outgrows_it(checkpoints, reference):
    options = {"num_beams": 4, "max_new_tokens": 80, "min_new_tokens": 80, "no_repeat_ngram_size": 2}
    with Server(checkpoints["t5"], "--max-context", 256, "--kv-cache-bytes", 512 * T5_TOKEN_BYTES) as server:
        ask = partial(server.client.generate, **options)
        replies, _ = server.together([partial(ask, **source) for source in SOURCES[:3]])
        assert server.backend.stats.preemptions
        for source, reply in zip(SOURCES[:3], replies, strict=True):
            assert list(reply.token_ids) == reference.token_ids(source, **options)
        with pytest.raises(InvalidRequestError, match="num_beams: the beams have outgrown the KV cache"):
            ask("Hello", num_beams=16)
        server.settle()


def test_a_failed_step_is_retried_and_a_cancelled_search_frees_its_blocks(t5, reference):
    options = {"num_beams": 3, "max_new_tokens": 8}
    calls = [partial(t5.client.generate, **source, **options) for source in SOURCES[:2]]
    with t5.steps(hold_at=1, failing=[4]) as steps:
        *replies, _ = at_once(*calls, lambda: t5.release_after(steps, 2))
    assert [list(reply.token_ids) for reply in replies] == [
        reference.token_ids(source, **options) for source in SOURCES[:2]
    ]
    with t5.steps(failing=[2]), pytest.raises(InternalError):
        calls[0]()
    with t5.steps(hold_at=2) as steps:
        with t5.client.stream("Hello", num_beams=3, ignore_eos=True):
            steps.wait_until_held()
        wait_until(lambda: not t5.open_calls)
        steps.released.set()
        t5.settle()
    assert steps.count == 2


def test_long_candidates_are_scored_over_several_steps(t5, reference):
    prompt, texts = STORY * 2, [STORY * 2, "no"]
    for text, score in zip(texts, t5.client.score(prompt, candidates=texts).scores, strict=True):
        loss = reference.model(**reference.tokenizer(prompt, text_target=text, return_tensors="pt")).loss
        assert -score.logprob / score.token_count == pytest.approx(loss.item(), rel=1e-4)


def test_named_adapters_share_a_step_with_the_base(fine_tunes):
    names = {"": "t5", "lora": "t5_lora", "dora": "t5_dora"}
    flags = [f"--adapter={name}={fine_tunes[recipe].folder}" for name, recipe in names.items() if name]
    with Server(fine_tunes["t5"].folder, "--backend", "batching", *flags) as server:
        checks = [
            partial(fine_tunes[recipe].check, partial(server.client.generate, adapter=name))
            for name, recipe in names.items()
        ]
        server.together(checks)


@pytest.mark.parametrize(("name", "backend"), [("bart_dora", "batching"), ("t5_ia3", "generate")])
def test_an_adapter_as_the_model(fine_tunes, name, backend):
    with Server(fine_tunes[name].folder) as server:
        assert server.client.info().backend == backend
        fine_tunes[name].check(server.client.generate)
