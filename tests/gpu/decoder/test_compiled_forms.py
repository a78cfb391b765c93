"""Start-up launches every form of a kernel that a later step can need, so nothing compiles while serving."""

import pytest
import torch

from tests.gpu.support import HALF, KERNELS, flags_for, saved
from tests.support.devices import REAL_GPU
from tests.support.engines import backend_for
from tests.support.models.families import random_family_model
from tests.support.runners import random_updates
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.runners.torch.kernels import launching


def form_of(kernel, arguments, constants):
    """What Triton specializes on: types, constants, alignment, and the number 1."""
    plain = kernel.do_not_specialize if REAL_GPU else kernel.kwargs.get("do_not_specialize") or ()

    def kind(name, value):
        if torch.is_tensor(value):
            return value.dtype, value.data_ptr() % 16 == 0
        return (value == 1, value % 16 == 0) if type(value) is int and name not in plain else type(value)

    return kernel.__name__, *map(kind, kernel.arg_names, arguments), *constants.items()


# An adapter on only some of a product's layers does need a new form if their widths are no multiples of 16.
# So the hybrid has as many heads as a real one.
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16}


@pytest.mark.parametrize(
    ("name", "settings", "quantize"),
    [
        ("gpt_oss", {"layer_types": ["sliding_attention"]}, "auto"),
        ("gemma4_moe", {"layer_types": ["full_attention"], "global_head_dim": 512}, "int8"),
        ("qwen3_5_text", HYBRID, "nf4"),
    ],
    ids=["sinks and experts", "wide heads in int8", "a hybrid in nf4"],
)
def test_no_step_of_a_16_bit_model_needs_a_new_form(name, settings, quantize, tmp_path, monkeypatch):
    forms, launch, runs = set(), launching.launch, True

    def noted(kernel, grid, *arguments, **constants):
        forms.add(form_of(kernel, arguments, constants))
        if runs:
            launch(kernel, grid, *arguments, **constants)

    monkeypatch.setattr(launching, "launch", noted)
    saved(random_family_model(name, num_hidden_layers=len(settings["layer_types"]), **settings), tmp_path)
    flags = ("--dtype", HALF, "--quantize", quantize, "--cuda-graphs", "off", *flags_for(2, 6))
    with backend_for(tmp_path, *flags) as backend:
        assert backend.reason == KERNELS
        runner, known, runs = backend.backend.runner, forms.copy(), REAL_GPU
        layers = runner.layers()
        for adapter in (None, *(runner.prepare(random_updates(layers, rank)) for rank in (1, 17))):
            for lengths in ([1], [2], [1] * 16, [1, 15], [300]):
                runner.run(Batch.of([Span([30] * n, 0, [0] * 19, 1, adapter) for n in lengths]))
    assert forms == known
