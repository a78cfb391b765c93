"""On the native runner, no load changes a bit of a reply."""

from functools import cache

import pytest
import torch

from tests.support.checkpoints import random_model
from tests.support.fine_tunes import load
from tests.support.loads import CONTEXT, check_same_bits
from tests.support.runners import native_runner
from tokenwire_server.models.placement import convert


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "int8", "nf4"])
def test_tokens_and_logprobs_are_those_of_a_request_alone(weights, tmp_path):
    model = random_model("llama")
    if weights in ("int8", "nf4"):
        model.save_pretrained(tmp_path)
        model = load(tmp_path, weights)
    if weights != "float32":
        convert(model, torch.bfloat16)
    check_same_bits(cache(lambda threads: native_runner(model, CONTEXT, threads)))
