"""The C++ decoder against transformers, on every instruction set that this machine can run."""

import copy
import ctypes

import numpy as np
import pytest
import torch

from tests.support.models.checkpoints import CONTEXT, GEMMA2, random_model
from tests.support.models.families import random_family_model
from tests.support.models.fine_tunes import QUANTIZATIONS, dequantize, load
from tests.support.models.fp8 import STATIC, blocks, load_plain, save_fp8
from tests.support.models.int4 import save_4_bit
from tests.support.models.mxfp4 import load_dequantized, load_packed, save_mxfp4
from tests.support.runners import (
    loaded_by_transformers,
    paged_logits,
    plain_data,
    quantized,
    random_sequences,
    random_updates,
    reference_logits,
    worst_error,
)
from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.hf.placed import convert
from tokenwire_server.hf.quantized import packed_tensor
from tokenwire_server.models.weights.calibration import Calibration
from tokenwire_server.models.weights.quantize import quantize
from tokenwire_server.runners.cpu import abi, build
from tokenwire_server.runners.cpu.quantizer import quantize_with
from tokenwire_server.runners.cpu.runner import NativeRunner

RUNNABLE = build.runnable_instruction_sets()
# Compiling takes long, and `make test-kernels` checks the builds between the best and these.
BUILDS = {
    name: build.INSTRUCTION_SETS[name] for name in RUNNABLE if name in (RUNNABLE[0], "avx2", "portable")
}
if "avx512_bf16" not in RUNNABLE:
    # Its tiles, packing and rounding, in portable code.
    BUILDS["16 lanes"] = ("-DTOKENWIRE_LANES=16", "-DTOKENWIRE_BFLOAT16_DOT", "-DTOKENWIRE_VNNI", "-O1")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "odd sizes": (
        "llama",
        {
            "hidden_size": 42,
            "intermediate_size": 701,
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
            "head_dim": 22,
        },
    ),
    "no groups": ("llama", {"num_key_value_heads": 4, "head_dim": 80}),
    "mistral": ("mistral", {"sliding_window": 21}),
    "qwen2": (
        "qwen2",
        {
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 1,
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN_ROPE}),
    "gemma2": ("gemma2", GEMMA2),
}
SEQUENCES = random_sequences([150, 70, 33, 16, 1])
BLOCKS = 20


@pytest.fixture(params=BUILDS.values(), ids=BUILDS)
def flags(request):
    return request.param


def make_runner(model, flags, threads=2):
    runner = NativeRunner(*plain_data(model), CONTEXT, threads, flags)
    runner.allocate(BLOCKS, 2 * len(SEQUENCES))
    runner._cache.fill_(0xFF)  # NaN in every format, wherever a kernel must not look
    runner._states.fill_(0xFF)
    return runner


def tiny(name):
    model_type, settings = MODELS[name]
    return random_model(model_type, **copy.deepcopy(settings))


@pytest.mark.parametrize("name", MODELS)
def test_float32_logits_equal_transformers(flags, name):
    model = tiny(name)
    assert (
        worst_error(paged_logits(make_runner(model, flags), SEQUENCES, 1), reference_logits(model, SEQUENCES))
        < 1e-4
    )


@pytest.mark.parametrize("name", ["gemma4_moe", "qwen3_5_moe", "lfm3", "nemotron_h", "gpt_oss"])
def test_mixers_and_experts_equal_transformers(flags, name):
    model = random_family_model(name)
    assert (
        worst_error(paged_logits(make_runner(model, flags), SEQUENCES, 1), reference_logits(model, SEQUENCES))
        < 3e-4
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.15), (torch.float16, 0.02)])
@pytest.mark.parametrize("name", ["odd sizes", "qwen2", "gemma2"])
def test_16_bit_weights_differ_only_by_the_rounding_of_the_cache(flags, name, dtype, tolerance):
    model = tiny(name)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    runner = make_runner(model, flags)
    assert (
        worst_error(paged_logits(runner, SEQUENCES, 1), reference_logits(model.float(), SEQUENCES))
        < tolerance
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cache_rounds_as_torch_does(flags, dtype):
    model = random_model(
        "llama", num_hidden_layers=1, num_key_value_heads=1, num_attention_heads=1, head_dim=64
    )
    scales = torch.logspace(-8, 6, 64)[:, None]  # subnormal to overflowing in float16
    model.model.layers[0].self_attn.v_proj.weight.mul_(scales).clamp_(-6e4, 6e4)
    # One input, of exactly 8 after the norm, so that every arithmetic gives the same products.
    model.config.rms_norm_eps = 0.0
    model.model.embed_tokens.weight.copy_(torch.eye(64).repeat(5, 1)[: model.config.vocab_size])
    model.model.layers[0].input_layernorm.weight.fill_(1.375)
    caches = []
    for kind in (dtype, torch.float32):
        runner = make_runner(model.to(kind), flags)
        runner.run(Batch.of([Span(SEQUENCES[3], 0, [0], 0)]))
        caches.append(runner._cache[: runner.cache_spec.full_bytes].view(kind)[16 * 64 :])
    # Sorted, since the types differ in layout.
    assert torch.equal(caches[0].sort().values, caches[1].to(dtype).sort().values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["odd sizes", "gemma2"])
def test_batching_chunking_and_threads_change_no_bit(flags, name, dtype):
    model = tiny(name).to(dtype)
    alone = make_runner(model, flags, threads=1)
    whole = [alone.run(Batch.of([Span(s, 0, range(10), len(s))])).fetch().copy() for s in SEQUENCES]
    for seed, threads in enumerate([1, 2, 3, 7]):
        for rows, expected in zip(
            paged_logits(make_runner(model, flags, threads), SEQUENCES, seed), whole, strict=True
        ):
            assert all(np.array_equal(row, expected[position]) for position, row in rows.items())


def test_a_struct_that_differs_from_its_cpp_twin_is_refused(monkeypatch):
    monkeypatch.setattr(abi, "sizeof", lambda struct: ctypes.sizeof(struct) + 8 * (struct is abi.Sublayer))
    with pytest.raises(UnsupportedError, match=r"Sublayer has \d+ bytes in C\+\+"):
        abi.bind(build.library_path(BUILDS[RUNNABLE[0]]))


@pytest.mark.parametrize("name", [n for n in build.buildable_instruction_sets() if n not in BUILDS])
def test_the_instruction_sets_that_cannot_run_here_still_build(name):
    assert b"tokenwire_run" in build.library_path((*build.INSTRUCTION_SETS[name], "-O0")).read_bytes()


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        (Span([260], 0, [0], 1), "token id"),
        (Span([1], 16, [0], 1), "position"),
        (Span([1], 0, [-1], 1), "block"),
    ],
)
def test_a_bad_index_never_reaches_the_kernels(span, cause):
    with pytest.raises(IndexError, match=cause):
        make_runner(tiny("mistral"), BUILDS[RUNNABLE[0]]).run(Batch.of([span]))


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [("gpt2", {}, "GPT2LMHeadModel is not"), ("llama", {"hidden_act": "relu"}, "no relu activation")],
)
def test_other_models_are_refused(model_type, settings, cause):
    with pytest.raises(UnsupportedError, match=cause):
        make_runner(random_model(model_type, **settings), ())


@pytest.mark.parametrize("kind", QUANTIZATIONS)
@pytest.mark.parametrize("depth", [704, 72])  # 11 blocks, and blocks that run across rows
def test_quantized_weights_stay_small_and_equal_their_dense_values(flags, kind, depth, tmp_path):
    random_model("qwen2", intermediate_size=depth, num_key_value_heads=1).save_pretrained(tmp_path)
    model = load(tmp_path, kind)
    runner = make_runner(model, flags)
    assert (
        runner._model.struct.linears[0].format == abi.FORMATS[torch.int8 if kind == "int8" else torch.uint8]
    )
    dequantize(model)
    assert worst_error(paged_logits(runner, SEQUENCES, 1), reference_logits(model, SEQUENCES)) < 1e-4
    for path, layer in runner.layers().items():
        torch.testing.assert_close(layer.weight(), model.get_submodule(path).weight)


@pytest.mark.parametrize("kind", QUANTIZATIONS)
def test_integer_products_are_as_close_as_16_bit_arithmetic_and_change_no_bit(flags, kind, tmp_path):
    random_model("qwen2", intermediate_size=704, num_key_value_heads=1).save_pretrained(tmp_path)
    model = load(tmp_path, kind)
    convert(model, torch.float16)
    runner = make_runner(model, flags)
    assert runner._model.struct.linears[0].integer_products
    paged = paged_logits(runner, SEQUENCES, 1)
    for tokens, rows in zip(SEQUENCES, paged, strict=True):
        alone = runner.run(Batch.of([Span(tokens, 0, range(10), len(tokens))])).fetch()
        assert all(np.array_equal(row, alone[position]) for position, row in rows.items())
    convert(model, torch.float32)
    dequantize(model)
    tolerance = 1.5 * error_of_8_bit_inputs(model) if kind == "int8" else 0.02
    assert worst_error(paged, reference_logits(model, SEQUENCES)) < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("width", [701, 3])
def test_the_kernels_quantize_to_the_bits_of_plain_torch(flags, width, dtype):
    noise = torch.randn(401, width, generator=torch.Generator().manual_seed(0))
    weight = (noise * noise.abs() * torch.logspace(-9, 3, len(noise))[:, None]).to(dtype)
    weight[0], weight[1], weight[2], weight[3, 1] = 0, 1, -weight[200].abs(), torch.nan
    ours = quantize_with(abi.bind(build.library_path(flags)), weight, "int8")
    torch.testing.assert_close(ours.dense(), quantize(weight, "int8").dense(), rtol=0, atol=0, equal_nan=True)
    assert ours.dense().isnan().any(dim=1).nonzero().tolist() == [[3]]


def error_of_8_bit_inputs(model):
    """How far plain torch moves when each layer's inputs are rounded, in blocks of 32."""

    def rounded(_, inputs):
        blocks = inputs[0].unflatten(-1, (-1, 32))
        scales = blocks.abs().amax(-1, keepdim=True) / 127
        return ((blocks / scales).round() * scales).flatten(-2)

    coarse = copy.deepcopy(model)
    for path, layer in coarse.named_modules():
        if path.endswith("proj"):
            layer.register_forward_pre_hook(rounded)
    moved = [dict(enumerate(rows)) for rows in reference_logits(coarse, SEQUENCES)]
    return worst_error(moved, reference_logits(model, SEQUENCES))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("group", "act_order"), [(16, False), (32, True), (128, False), (-1, False)])
def test_int4_equals_its_dense_values_and_changes_no_bit(flags, group, act_order, dtype, tmp_path):
    dense = save_4_bit(tmp_path, "gptq", group, act_order, hidden_size=128, intermediate_size=640)
    runner = make_runner(loaded_by_transformers(tmp_path, dtype=dtype), flags)
    matrix = runner._model.struct.linears[0]
    assert matrix.format == abi.FORMATS[torch.bits4x2]
    assert matrix.integer_products == (dtype == "float16" and group != 16)
    paged = paged_logits(runner, SEQUENCES, 1)
    tolerance = 1e-4 if dtype == "float32" else 1.5 * error_of_8_bit_inputs(dense)
    assert worst_error(paged, reference_logits(dense, SEQUENCES)) < tolerance
    for tokens, rows in zip(SEQUENCES, paged, strict=True):
        alone = runner.run(Batch.of([Span(tokens, 0, range(10), len(tokens))])).fetch()
        assert all(np.array_equal(row, alone[position]) for position, row in rows.items())
    for path, layer in runner.layers().items():
        if path != "lm_head":
            assert torch.equal(layer.weight(), dense.get_submodule(path).weight)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-4), ("float16", 0.03)])
def test_mxfp4_experts_equal_their_dense_values_and_change_no_bit(flags, dtype, tolerance, tmp_path):
    runner = make_runner(load_packed(save_mxfp4(tmp_path), dtype), flags)
    paged = paged_logits(runner, SEQUENCES, 1)
    assert worst_error(paged, reference_logits(load_dequantized(tmp_path), SEQUENCES)) < tolerance
    for tokens, rows in zip(SEQUENCES, paged, strict=True):
        alone = runner.run(Batch.of([Span(tokens, 0, range(10), len(tokens))])).fetch()
        assert all(np.array_equal(row, alone[position]) for position, row in rows.items())


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-4), ("bfloat16", 0.15)])
@pytest.mark.parametrize("settings", [blocks(16, 32), blocks(128, 128), STATIC], ids=["32", "128", "static"])
def test_fp8_equals_its_dense_values_and_changes_no_bit(flags, settings, dtype, tolerance, tmp_path):
    """The width is no multiple of a block, nor of the kernels' step of 64."""
    folder, plain = save_fp8(tmp_path, "qwen3", settings, intermediate_size=728)
    runner, dense = make_runner(loaded_by_transformers(folder, dtype=dtype), flags), load_plain(plain)
    paged = paged_logits(runner, SEQUENCES, 1)
    assert worst_error(paged, reference_logits(dense, SEQUENCES)) < tolerance
    for tokens, rows in zip(SEQUENCES, paged, strict=True):
        alone = runner.run(Batch.of([Span(tokens, 0, range(10), len(tokens))])).fetch()
        assert all(np.array_equal(row, alone[position]) for position, row in rows.items())
    for path, layer in runner.layers().items():
        assert path == "lm_head" or torch.equal(layer.weight(), dense.get_submodule(path).weight)


def test_an_int8_head_stays_close_and_leaves_a_tied_embedding_exact(flags):
    model = tiny("qwen2").half()
    runner = NativeRunner(*plain_data(model), CONTEXT, 2, flags, int8_head=True)
    runner.allocate(BLOCKS)
    struct = runner._model.struct
    formats = (struct.linears[struct.head].format, struct.embedding.table.format)
    assert formats == (abi.FORMATS[torch.int8], abi.FORMATS[torch.float16])
    error = worst_error(paged_logits(runner, SEQUENCES, 1), reference_logits(model.float(), SEQUENCES))
    assert error < 0.06


def test_int4_takes_8_bit_layers_on_the_same_input_and_embeds_from_a_tied_head(flags):
    model = tiny("qwen2").half()
    paths = frozenset(["model.layers.0.self_attn.v_proj", "model.layers.1.mlp.gate_proj"])
    quantized(model, "int4", Calibration(eight_bit=paths))
    runner = NativeRunner(*plain_data(model), CONTEXT, 2, flags, int8_head=True, quantize="int4")
    runner.allocate(BLOCKS)
    struct = runner._model.struct
    assert struct.linears[struct.head].weights == struct.embedding.table.weights
    paged = paged_logits(runner, SEQUENCES, 1)
    packed_tensor.dequantize(model)
    table = model.float().lm_head.weight.data
    table.copy_(quantize(table, "int8").dense())
    assert worst_error(paged, reference_logits(model, SEQUENCES)) < 2 * error_of_8_bit_inputs(model)


def test_an_outlier_among_8_bit_inputs_coarsens_only_its_neighbours(flags):
    model = random_model("llama", hidden_size=128, intermediate_size=128).half()
    for layer in model.model.layers:
        # A block of inputs a thousand times the others, which the weights ignore.
        layer.post_attention_layernorm.weight[:32] *= 1000
        layer.mlp.gate_proj.weight[:, :32] = layer.mlp.up_proj.weight[:, :32] = 0
    quantized(model, "int4")
    paged = paged_logits(make_runner(model, flags), SEQUENCES, 1)
    packed_tensor.dequantize(model)
    model.float()
    assert worst_error(paged, reference_logits(model, SEQUENCES)) < 1.5 * error_of_8_bit_inputs(model)


def test_nan_survives_the_rounding_to_integers(flags):
    model = tiny("mistral").half()
    model.model.norm.weight[5] = torch.nan
    runner = NativeRunner(*plain_data(model), CONTEXT, 1, flags, int8_head=True)
    assert np.isnan(runner.run(Batch.of([Span([1], 0, [0], 1)])).fetch()).all()


@pytest.mark.parametrize("window", [None, 21, 300])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.25)])
def test_contexts_of_several_segments_equal_transformers_and_change_no_bit(flags, window, dtype, tolerance):
    model = random_model("mistral", sliding_window=window)
    convert(model, dtype)
    sequences = random_sequences([600, 270, 40])
    paged = []
    for threads in (1, 5):  # with more threads, segments are shared out
        runner = NativeRunner(*plain_data(model), 600, threads, flags)
        runner.allocate(60)
        runner._cache.fill_(0xFF)
        paged.append(paged_logits(runner, sequences, threads))
    assert worst_error(paged[1], reference_logits(model.float(), sequences)) < tolerance
    for one, other in zip(*paged, strict=True):
        assert all(np.array_equal(one[position], other[position]) for position in one.keys() & other.keys())


def test_mixed_adapters_equal_torch_and_change_no_bit_of_each_other(flags):
    model = tiny("odd sizes")
    runner, hooks = make_runner(model, flags), AdapterHooks(model)
    updates = [random_updates(runner.layers(), rank) for rank in (3, 40)]
    chosen = [updates[0], updates[1], None, updates[1], updates[0]]
    packed = [update and runner.prepare(update) for update in chosen]
    expected = []
    for tokens, update in zip(SEQUENCES, chosen, strict=True):
        with hooks.applied_throughout(update and hooks.prepare(update)):
            expected += reference_logits(model, [tokens])
    mixed = paged_logits(runner, SEQUENCES, 3, packed)
    assert worst_error(mixed, expected) < 1e-4
    for tokens, adapter, rows in zip(SEQUENCES, packed, mixed, strict=True):
        alone = runner.run(Batch.of([Span(tokens, 0, range(10), len(tokens), adapter)])).fetch()
        assert all(np.array_equal(row, alone[position]) for position, row in rows.items())


@pytest.mark.parametrize("name", ["gemma4_moe", "qwen3_5_moe"])
def test_a_step_whose_rows_are_shared_among_threads_changes_no_bit(flags, name):
    model = random_family_model(name).to(torch.bfloat16)
    runners = [make_runner(model, flags, threads) for threads in (1, 2, 3)]
    updates, logits = random_updates(runners[0].layers(), 3), []
    for runner in runners:
        adapter = runner.prepare(updates)
        first, second, third = random_sequences([80, 110, 111])  # groups of rows end within the last two
        spans = [
            Span(first, 0, range(5), 80, state_slots=(0, 1)),
            Span(second, 0, range(5, 12), 100, adapter, state_slots=(2, 3)),
            Span(third, 0, range(12, 19), 111, adapter, state_slots=(4, 5)),
        ]
        logits.append(runner.run(Batch.of(spans)).fetch().copy())
    assert all(np.array_equal(shared, logits[0]) for shared in logits[1:])
