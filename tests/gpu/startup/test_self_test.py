"""If any one kernel is a little wrong, its self-test finds it and the model is served in plain torch."""

import pytest
import torch

from tests.gpu.support import PLAIN, flags_for, launches_of, saved
from tests.gpu.test_compiling import ON_TENSOR_CORES, OTHERS, SAMPLING
from tests.support.devices import DEVICE, REAL_GPU
from tests.support.engines import backend_for
from tests.support.models.families import random_family_model
from tests.support.models.int4 import save_4_bit
from tests.support.models.reference import Reference
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.runners.torch.kernels import attention, launching, self_test
from tokenwire_server.runners.torch.kernels.linear import lora
from tokenwire_server.runners.torch.operations import Scoring

# Each kernel's output, a model that launches it, and the self-test that must fail.
KERNELS = {
    "_add_and_norm": ("normed", "llama", "norm"),
    "_rotate_and_write": ("output", "llama", "rope"),
    "_write": ("values", "llama", "attention"),
    "_decode": ("split_outputs", "llama", "attention"),
    "_merge": ("output", "llama", "attention"),
    "_prefill": ("output", "llama", "attention"),
    "_shrink": ("parts", "llama", "adapter"),
    "_expand": ("y_0", "llama", "adapter"),
    "_gated": ("output", "llama", "activate"),
    "_draw": ("tokens", "llama", "sampling"),
    "_convolve": ("y", "hybrid", "convolution"),
    "_scan": ("output", "hybrid", "recurrence"),
    "_grouped_linear": ("y", "hybrid", "expert"),
    "_product": ("y", "gptq", "product"),
}


def test_no_kernel_is_left_out():
    """The sampler's first kernel only tells the second where to look. An encoder's has its own tests."""
    assert {*KERNELS, "_group_maxima", "_packed_attention"} == ON_TENSOR_CORES | OTHERS | SAMPLING


def spoil(patch, name):
    """By an error that 16-bit logits would hide."""
    launch = launching.launch

    def launch_wrongly(kernel, grid, *arguments, **constants):
        launch(kernel, grid, *arguments, **constants)
        if kernel.__name__ == name:
            output = arguments[kernel.arg_names.index(KERNELS[name][0])]
            output.mul_(1.01 if output.is_floating_point() else 0)

    patch.setattr(launching, "launch", launch_wrongly)


@pytest.fixture(scope="module")
def models(one_layer, tmp_path_factory):
    """Each is a folder and its answer."""
    settings = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    hybrid, gptq = map(tmp_path_factory.mktemp, ("hybrid", "gptq"))
    saved(model := random_family_model("qwen3_5_moe", **settings), hybrid)
    dense = save_4_bit(gptq, "gptq", act_order=True, num_hidden_layers=1)
    return {
        "llama": one_layer,
        "hybrid": (hybrid, Reference(hybrid, model).answer({"prompt": "Hi"})),
        "gptq": (gptq, Reference(gptq, dense).answer({"prompt": "Hi"})),
    }


@pytest.mark.parametrize("name", KERNELS)
def test_a_wrong_kernel_costs_all_kernels_and_no_answer(models, monkeypatch, caplog, name):
    _, model, test = KERNELS[name]
    spoil(monkeypatch, name)
    with backend_for(models[model][0], *flags_for(1, 6)) as backend:
        assert backend.reason.startswith(f"{PLAIN}; no Triton kernels, because the {test} kernels ")
        assert backend.reason.count("; no ") == 1
        assert backend.reason.partition("; ")[2] in caplog.text
        monkeypatch.delattr(launching, "launch")
        backend.check((models[model][1], None), new_tokens=3)
    assert caplog.text.count("the quantized weights are dequantized") == (model == "gptq")


def test_nf4_goes_to_bitsandbytes_if_its_kernel_is_wrong(fine_tunes, monkeypatch):
    spoil(monkeypatch, "_product")
    with backend_for(fine_tunes["qlora"].folder, *flags_for(1, 48)) as backend:
        assert backend.reason.startswith(f"{PLAIN}; no Triton kernels, because the product kernels differ")
        assert "4bit" in " ".join(launches_of(backend.backend.runner, Batch.of([Span([5], 0, [0], 1)])))
        backend.check((fine_tunes["qlora"].answers[0], None))


@pytest.mark.parametrize("base", ["llama", "gpt2"], ids=["with a spec", "without"])
def test_an_adapter_kernel_that_fails_on_one_shape_is_found_before_any_is_loaded(
    fine_tunes, monkeypatch, base
):
    apply, adapted = lora.apply, fine_tunes[{"llama": "lora", "gpt2": "gpt2_dora"}[base]]
    monkeypatch.setattr(lora, "apply", lambda x, *rest: None if x.shape[1] > 64 else apply(x, *rest))
    with backend_for(fine_tunes[base].folder, *flags_for(1, 40), f"--adapter=a={adapted.folder}") as backend:
        assert "no Triton kernels, because the adapter kernels differ" in backend.reason
        backend.check((adapted.answers[0], backend.load(adapted.folder, 2)))


@pytest.mark.parametrize("dtype", [torch.float16, *[torch.bfloat16] * REAL_GPU], ids=str)
def test_a_window_that_only_a_long_context_shows_is_tried(monkeypatch, dtype):
    shape = self_test.AttentionShape(2, 1, 64, 64, Scoring(0.1, 1024), dtype, torch.device(DEVICE))
    self_test.check_attention(shape, 1200)
    decode = attention.decode
    monkeypatch.setattr(attention, "decode", lambda *given: decode(*given[:-1], Scoring(0.1)))
    with pytest.raises(UnsupportedError, match="attention kernels differ"):
        self_test.check_attention(shape, 1200)
    assert self_test.SelfTest({}, 8192)._longest > 4096  # the usual window
