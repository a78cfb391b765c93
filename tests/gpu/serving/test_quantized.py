"""Quantized models through the engine, on the product kernel and in graphs."""

import pytest
import torch

from tests.gpu.support import GRAPHS, count_replays, flags_for, launches_of
from tests.support.engines import backend_for
from tests.support.models.checkpoints import save_random
from tests.support.models.families import random_lora
from tests.support.models.fine_tunes import load
from tests.support.models.fp8 import STATIC, blocks, save_fp8
from tests.support.models.int4 import save_4_bit
from tests.support.models.reference import Reference
from tests.support.runners import calibration_of, quantized
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.hf.quantized import packed_tensor
from tokenwire_server.models.weights import fp8, int4

pytestmark = pytest.mark.usefixtures("quick_starts")

STEP = Batch.of([Span([5], 0, [0], 1)])


def test_a_served_qlora_runs_in_the_graphs(fine_tunes):
    with backend_for(fine_tunes["qlora"].folder, *flags_for(1, 48)) as backend:
        assert backend.reason == GRAPHS
        replays = count_replays(backend.backend.runner)
        backend.check((fine_tunes["qlora"].answers[0], None))
    assert replays == [(1, True)] * 3


def test_int4_stays_packed_and_is_never_dequantized_in_a_step(tmp_path, monkeypatch, caplog):
    dense = save_4_bit(tmp_path, "gptq", act_order=True, num_hidden_layers=1)
    with backend_for(tmp_path, *flags_for(2, 6)) as backend:
        assert backend.reason == GRAPHS
        assert "dequantized" not in caplog.text
        monkeypatch.delattr(int4.Int4, "dense")
        backend.check((Reference(tmp_path, dense).answer({"prompt": "Hi"}), None))
        launches = launches_of(backend.backend.runner, STEP)
    assert (launches["_product"], launches["linear"]) == (4 + 1, 0)  # the head too, for equal bits


def test_quantize_int4_runs_its_8_bit_layers_beside_the_others(tmp_path):
    save_random(tmp_path, "llama", num_hidden_layers=1)
    calibration = calibration_of(tmp_path)
    assert "model.layers.0.self_attn.v_proj" in calibration.eight_bit
    packed_tensor.dequantize(dense := quantized(load(tmp_path), "int4", calibration))
    with backend_for(tmp_path, "--quantize", "int4", *flags_for(2, 6)) as backend:
        assert backend.reason == GRAPHS
        backend.check((Reference(tmp_path, dense).answer({"prompt": "Hi"}), None))


def test_int8_runs_in_the_graphs_and_rounds_no_activation(fine_tunes):
    """The answer is that of the dequantized weights, which bitsandbytes' own layers would miss."""
    with backend_for(fine_tunes["int8"].folder, *flags_for(1, 48)) as backend:
        assert backend.reason == GRAPHS
        replays = count_replays(backend.backend.runner)
        backend.check((fine_tunes["int8"].answers[0], None))
        launches = launches_of(backend.backend.runner, STEP)
    assert replays == [(1, False)] * 3
    assert (launches["_product"], launches["linear"]) == (2 * 4, 1)


@pytest.mark.parametrize(
    ("family", "settings", "sizes"),
    [
        ("qwen3_moe", blocks(16, 64), {"num_hidden_layers": 1}),
        (
            "qwen3_5",
            blocks(16, 64),
            {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
        ),
        ("ministral3", STATIC, {"num_hidden_layers": 1}),
    ],
)
def test_a_lora_on_fp8_never_dequantizes_it_in_a_step(family, settings, sizes, tmp_path, monkeypatch, caplog):
    folder, plain = save_fp8(tmp_path, family, settings, **sizes)
    (model := random_lora(plain, target_modules=["q_proj", "in_proj_z", "o_proj"])).save_pretrained(
        tmp_path / "lora"
    )
    with backend_for(tmp_path / "lora", "--base-model", folder, *flags_for(2, 6)) as backend:
        assert backend.reason == GRAPHS
        assert "dequantized" not in caplog.text
        monkeypatch.delattr(fp8.Fp8, "dense")
        backend.check((Reference(folder, model).answer({"prompt": "Hi"}), None))


def test_quantize_fp8_runs_on_fp8_tensor_cores_in_the_graphs(one_layer, fp8_card):
    folder, answer = one_layer
    with backend_for(folder, "--quantize", "fp8", "--dtype", "float16", *flags_for(2, 6)) as backend:
        assert (backend.reason, backend.started.metadata.quantization) == (GRAPHS, "fp8")
        reply = backend.submit(answer.prompt_ids, max_new_tokens=1)()
        launches = launches_of(backend.backend.runner, STEP)
    assert reply.logprobs[0].logprob == pytest.approx(answer.logprobs[0], abs=0.4)
    assert (launches["_round_inputs"], launches["_product"], launches["linear"]) == (4, 4 + 1, 0)


def test_a_dora_that_comes_after_repacking_gets_pefts_answer(fine_tunes, tensor_cores):
    """Its gains need the base's weights, which by then are joined, shuffled and on the device."""
    tune, flags = fine_tunes["qdora"], ("--dtype", "float16", "--cuda-graphs", "off", *flags_for(1, 4))
    with backend_for(fine_tunes["fp4"].folder, *flags) as backend:
        runner = backend.backend.runner
        assert all(product._group for product, _ in runner._model._sublayers[0].operation._inputs.products)
        adapter, answer = backend.load(tune.folder, 2).weights, tune.answers[0]
        runner.allocate(4)
        (logits,) = runner.run(Batch.of([Span(answer.prompt_ids, 0, range(4), 1, adapter)])).fetch()
    logprob = torch.tensor(logits).log_softmax(0)[answer.token_ids[0]]
    assert logprob == pytest.approx(answer.logprobs[0], abs=0.02)
