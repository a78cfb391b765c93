"""MXFP4 experts in memory. tests/families/test_mxfp4_serving.py serves them."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models.mxfp4 import load_dequantized, load_packed, save_mxfp4
from tokenwire_server.hf.architecture import skeleton_of
from tokenwire_server.hf.footprint import weight_bytes
from tokenwire_server.hf.quantized.packed_tensor import Mxfp4Stack

STACK = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_mxfp4(tmp_path_factory.mktemp("mxfp4"))


def test_a_stack_reads_as_transformers_dequantizes_it_and_refuses_changes(folder):
    stack, dense = load_packed(folder).get_parameter(STACK), load_dequantized(folder).get_parameter(STACK)
    assert (type(stack), stack.dtype) == (Mxfp4Stack, torch.bfloat16)
    for ours, theirs in [(stack[2].float(), dense[2]), (stack.float() * 1, dense)]:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=6 * 2**-127)
    with pytest.raises(TypeError, match="cannot be changed in place"):
        stack.zero_()


def test_the_estimate_of_memory_is_the_size_of_the_files(folder):
    estimate = weight_bytes(
        skeleton_of(AutoModelForCausalLM, AutoConfig.from_pretrained(folder), None), 2, "mxfp4"
    )
    assert estimate == pytest.approx(
        sum(path.stat().st_size for path in folder.glob("*.safetensors")), rel=0.01
    )
