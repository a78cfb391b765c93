"""On the native runner, no load changes a bit of a reply."""

from functools import cache, partial

import pytest
import torch

from tests.support.loads import CONTEXT, check_same_bits
from tests.support.models.checkpoints import random_model
from tests.support.models.families import random_family_model
from tests.support.models.fine_tunes import load
from tests.support.models.heads import Head
from tests.support.runners import native_runner, quantized
from tokenwire_server.hf.placed import convert
from tokenwire_server.runners.cpu.mtp import NativeHead


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8", "int4", "nf4"])
def test_tokens_and_logprobs_are_those_of_a_request_alone(weights, tmp_path):
    model = random_model("llama")
    if weights in ("int8", "nf4"):
        model.save_pretrained(tmp_path)
        model = load(tmp_path, weights)
    if weights != "float32":
        convert(model, torch.bfloat16)
    if weights == "int4":
        quantized(model, "int4")
    check_same_bits(cache(lambda threads: native_runner(model, CONTEXT, threads)))


def test_a_hybrids_state_survives_wrong_drafts():
    check_same_bits(cache(partial(native_runner, random_family_model("qwen3_5_text"), CONTEXT)))


def test_a_draft_model_changes_no_bit():
    model, draft = (random_model("mistral", sliding_window=40) for _ in range(2))
    quantized(draft, "int4")  # so that it is often right, and often wrong
    runner_with = cache(lambda threads: native_runner(model, CONTEXT, threads))
    check_same_bits(runner_with, draft_runner=native_runner(draft, CONTEXT))


@pytest.mark.parametrize(("family", "dtype"), [("glm4_moe", torch.float32), ("qwen3_5_text", torch.bfloat16)])
def test_a_multi_token_head_changes_no_bit(family, dtype, tmp_path):
    (head := Head(model := random_family_model(family))).save(tmp_path)
    convert(model, dtype)
    check_same_bits(
        cache(lambda threads: native_runner(model, CONTEXT, threads)),
        examples=12,
        head_of=cache(lambda runner: NativeHead(runner, *head.plain_data(tmp_path))),
    )
