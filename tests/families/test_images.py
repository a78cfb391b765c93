"""Each family that takes images answers as transformers and peft do, on every path."""

import json
import shutil
from functools import cache, partial
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support.models.families import random_lora
from tests.support.models.family_configs import FAMILIES
from tests.support.models.fp8 import BLOCKS, STATIC, fp8_copy
from tests.support.models.images import KINDS, ImageReference, ask, picture, save_image_model, user
from tests.support.models.reference import STORY
from tests.support.server import Server, at_once
from tokenwire import InvalidRequestError
from tokenwire_server.hf.vision import int8, reader
from tokenwire_server.hf.vision.families import BATCHED
from tokenwire_server.hf.vision.features import run_tower
from tokenwire_server.models.families import MULTIMODAL
from tokenwire_server.models.tolerances import Tolerances
from tokenwire_server.models.weights.safetensors import SavedTensor
from tokenwire_server.runners.cpu.build import runnable_instruction_sets

PATHS = {"native": ["--runner=native"], "torch": ["--runner=torch"], "generate": ["--backend=generate"]}
FIRST_TURN = user(STORY[:30], picture(0), "What is this, and what is it for?")
CHATS = [
    [FIRST_TURN],
    [user(STORY[:30], picture(1), FIRST_TURN["content"][2])],  # the same tokens
    [FIRST_TURN, {"role": "assistant", "content": "A rug."}, user(picture(2, 64, 200), picture(3), "These?")],
    [{"role": "user", "content": STORY}],
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def build(name):
        folder = save_image_model(name, tmp_path_factory.mktemp(name))
        return folder, [*map(ImageReference.of(name, folder).about, CHATS)]

    return build


@pytest.mark.parametrize(("name", "settings"), [("qwen3_5", BLOCKS), ("ministral3", STATIC)])
def test_a_lora_on_an_fp8_release_sees_images(name, settings, tmp_path):
    folder = fp8_copy(plain := save_image_model(name, tmp_path / "plain"), settings)
    (model := random_lora(plain)).save_pretrained(tmp_path / "lora")
    answer = ImageReference.of(name, plain, model).about(CHATS[0])
    with Server(tmp_path / "lora", "--base-model", folder, *PATHS["native"]) as server:
        answer.check(ask(server.client, CHATS[0]))
        assert server.client.info().quantization == "fp8"


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize("name", KINDS)
def test_a_runner_matches_through_prefix_hits_chunks_and_preemption(models, name, runner):
    folder, answers = models(name)
    assert answers[0].prompt_ids == answers[1].prompt_ids
    assert answers[0].logprobs != pytest.approx(answers[1].logprobs, abs=1e-2)
    with Server(folder, *PATHS[runner]) as server:
        replies = [ask(server.client, chat) for chat in [*CHATS, CHATS[0]]]
        for answer, reply in zip([*answers, answers[0]], replies, strict=True):
            answer.check(reply)
        cached = [reply.summary.usage.cached_prompt_tokens for reply in replies]
        image_start = answers[0].prompt_ids.index(AutoConfig.from_pretrained(folder).image_token_id)
        assert cached[1] <= image_start < min(cached[2], cached[4])

        scheduler, steps = server.backend.scheduler, count(1)
        schedule, scheduler._step_tokens = scheduler.schedule, 13

        def preempting():
            if next(steps) % 7 == 0 and len(scheduler.running_set.running) > 1:
                scheduler.running_set.preempt(scheduler.running_set.running[-1])
            return schedule()

        scheduler.schedule = preempting
        calls = [partial(ask, server.client, chat, cache_salt=str(n)) for n, chat in enumerate(CHATS)]
        for answer, alone, reply in zip(answers, replies, server.together(calls)[0], strict=False):
            answer.check(reply)
            assert runner != "native" or reply.logprobs == alone.logprobs
        assert scheduler.running_set.preemptions
        server.settle()


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_vl", "qwen3_5", "gemma4", "ministral3"])
def test_generate_matches_with_several_calls_at_once(models, name):
    folder, answers = models(name)
    with Server(folder, *PATHS["generate"]) as server:
        replies = at_once(*(partial(ask, server.client, chat) for chat in CHATS))
    for answer, reply in zip(answers, replies, strict=True):
        answer.check(reply)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_every_path_scores_a_prompt_with_an_image_alike(models, name):
    scores = []
    for flags in PATHS.values():
        with Server(models(name)[0], *flags) as server:
            reply = ask(server.client, [user(STORY, STORY[:20], picture(0), "?")], 1, prompt_logprobs=True)
        scores.append([entry.logprob for entry in reply.prompt_logprobs[1:]])
    assert len(scores[2]) == reply.summary.usage.prompt_tokens - 1
    assert scores[:2] == [pytest.approx(scores[2], abs=1e-3)] * 2


def test_another_family_is_sent_to_generate(models, monkeypatch):
    folder, answers = models("qwen2_5_vl")
    monkeypatch.delitem(BATCHED, "qwen2_5_vl")
    with Server(folder) as server:
        with pytest.raises(InvalidRequestError, match=r"parts\[1\].image.*--backend generate"):
            ask(server.client, CHATS[0])
        answers[3].check(ask(server.client, CHATS[3]))


def test_every_multimodal_family_with_a_spec_is_batched_and_tested():
    assert set(MULTIMODAL) == set(BATCHED) == {FAMILIES[name].model_type for name in KINDS}


def with_soft_tokens(folder, copy, count):
    path = shutil.copytree(folder, copy) / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_soft_tokens": count}))
    return copy


def test_a_bidirectional_image_may_be_longer_than_a_step(models, tmp_path):
    folder = with_soft_tokens(models("gemma4")[0], tmp_path / "model", 560)
    answer = ImageReference.of("gemma4", folder).about(CHATS[0])
    with Server(folder) as server:
        assert len(answer.prompt_ids) > 2 * server.backend.scheduler._step_tokens
        answer.check(ask(server.client, CHATS[0]))


def test_an_image_that_would_attend_past_the_window_is_sent_to_generate(models, tmp_path):
    with (
        Server(with_soft_tokens(models("gemma4_unified")[0], tmp_path / "model", 140)) as server,
        pytest.raises(InvalidRequestError, match="more than 72 need a server with --backend generate"),
    ):
        ask(server.client, CHATS[0])


def test_mistral_takes_an_image_of_one_token(models):
    folder, chat = models("ministral3")[0], [user(picture(0, 10, 10), picture(1), "What?")]
    with Server(folder) as server:
        ImageReference.of("ministral3", folder).about(chat).check(ask(server.client, chat))


def test_a_tower_is_read_without_the_layers_that_draft_tokens(models, tmp_path):
    folder, answers = models("qwen3_5")
    file = shutil.copytree(folder, tmp_path / "model") / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.ones(4, 4)}, file, {"format": "pt"})
    spy = patch.object(SavedTensor, "read", autospec=True, side_effect=SavedTensor.read)
    with Server(file.parent) as server, spy as read:
        answers[0].check(ask(server.client, CHATS[0]))
    assert {call.args[0].name for call in read.call_args_list} == {
        n for n in load_file(file) if "visual" in n
    }


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["gemma4", "qwen2_5_vl"])
def test_score_gives_transformers_logprobs(models, name, path):
    folder, _ = models(name)
    reference, candidates = ImageReference.of(name, folder), ["A rug.", "Some coloured patches, blurred."]
    with Server(folder, *PATHS[path]) as server:
        scored = server.client.score(messages=CHATS[0], candidates=candidates)
    for text, score in zip(candidates, scored.scores, strict=True):
        expected = reference.reply_logprobs(CHATS[0], text)
        assert list(score.token_logprobs) == pytest.approx(expected, abs=3e-4)
    assert path == "generate" or scored.summary.cached_prompt_tokens > 64


@pytest.mark.parametrize(
    ("name", "path", "settings"),
    [
        ("idefics3", "native", {"use_dora": True}),
        ("qwen3_vl", "torch", {"use_rslora": True}),
        ("qwen3_5", "generate", {}),
        ("gemma4_e", "native", {}),
        ("gemma4", "torch", {}),
        ("gemma4_unified", "native", {}),
        ("ministral3", "native", {}),
        ("mistral3", "torch", {}),
        ("qwen2_5_vl", "native", {}),
        ("muse_glimmer", "torch", {}),
        ("qwen3_vl_moe", "native", {}),
        ("gemma3", "native", {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector"]}),
    ],
)
def test_lora_on_the_tower_applies_to_its_own_requests(models, tmp_path, name, path, settings):
    base, answers = models(name)
    model = random_lora(base, **settings)
    model.save_pretrained(tmp_path)
    adapted = ImageReference.of(name, base, model).about(CHATS[0])
    if name == "gemma3":  # as transformers 4 named the tower
        file = tmp_path / "adapter_model.safetensors"
        tensors = load_file(file)
        old = {
            n.replace(".model.vision_tower.encoder", ".vision_tower.vision_model.encoder"): t
            for n, t in tensors.items()
        }
        assert old.keys() != tensors.keys()
        save_file(old, file)
    with Server(tmp_path, f"--adapter=a={tmp_path}", "--serve-base", *PATHS[path]) as server:
        (tmp_path / "adapter_model.safetensors").unlink()
        for adapter, answer in [("", adapted), ("@base", answers[0]), ("a", adapted)]:
            answer.check(ask(server.client, CHATS[0], adapter=adapter))


@pytest.mark.parametrize("path", PATHS)
def test_a_lora_that_is_only_on_the_tower_shares_no_image_with_its_base(models, tmp_path, path):
    base, answers = models("qwen3_vl")
    model = random_lora(base, target_modules=["qkv"])
    model.save_pretrained(tmp_path)
    adapted = ImageReference.of("qwen3_vl", base, model).about(CHATS[0])
    assert adapted.logprobs != pytest.approx(answers[0].logprobs, abs=1e-2)
    with Server(tmp_path, f"--adapter=a={tmp_path}", "--serve-base", *PATHS[path]) as server:
        for adapter, answer in [("@base", answers[0]), ("", adapted), ("a", adapted)]:
            answer.check(ask(server.client, CHATS[0], adapter=adapter))
            answers[3].check(ask(server.client, CHATS[3], adapter=adapter))
        info = server.client.info()
    assert info.fingerprint == info.adapter_fingerprints["a"] != info.base_fingerprint


def test_an_adapter_that_only_peft_runs_takes_images(models, tmp_path):
    base, _ = models("qwen3_vl")
    model = random_lora(base, target_modules=["embed_tokens", "qkv"])
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    with Server(tmp_path) as server:
        ImageReference.of("qwen3_vl", base, model).about(CHATS[0]).check(ask(server.client, CHATS[0]))


@pytest.mark.skipif("avx512_vnni" not in runnable_instruction_sets(), reason="the tower needs VNNI for int8")
@pytest.mark.parametrize("is_close", [True, False])
def test_an_int8_tower_takes_adapters_or_stays_in_float32(models, tmp_path, monkeypatch, caplog, is_close):
    base, _ = models("idefics3")
    model = random_lora(base, target_modules=["fc1"], modules_to_save=["fc2"])
    model.save_pretrained(tmp_path)
    if not is_close:
        monkeypatch.setattr(int8, "tolerances", lambda _: Tolerances(0, 0, 0))
    with Server(tmp_path, "--quantize=int8") as server, patch.object(reader, "run_tower") as run:
        run.side_effect = run_tower
        ask(server.client, CHATS[0], 1)
    tower, inputs = run.call_args.args
    found, expected = run_tower(tower, inputs).values, run_tower(model.get_base_model(), inputs).values
    distance = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert 1e-3 < distance < 0.03 if is_close else distance < 1e-5
    assert ("stays in float32" not in caplog.text) == is_close
