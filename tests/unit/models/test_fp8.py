"""FP8 weights: their values, the layouts that are read, and their size in memory."""

import pytest
import torch
from transformers import AutoConfig, FineGrainedFP8Config

from tests.support.models.families import load_as_saved
from tests.support.models.fp8 import BLOCKS, BY_CHANNEL, STATIC, blocks, compressed, load_plain, save_fp8
from tests.support.models.tokenizers import byte_level
from tests.support.runners import loaded_by_transformers, native_runner
from tests.unit.models.test_reader import change_tensors, check_equals_the_bridge, direct
from tokenwire_server.api.errors import LoadError, StartupError
from tokenwire_server.hf import footprint
from tokenwire_server.models.weights import dense, fp8

UP = "model.layers.1.mlp.up_proj.weight"
LAYOUTS = {
    "Qwen3": ("qwen3", BLOCKS),
    "Qwen3 with experts": ("qwen3_moe", blocks(16, 32)),
    "Qwen3.5 with experts": ("qwen3_5_moe", blocks(16, 32)),
    "Ministral 3": ("ministral3", STATIC),
    "tiles that are cut short": ("qwen3_moe", blocks(100, 128)),
    "compressed-tensors": ("glm4_moe", BY_CHANNEL),
}


def test_each_code_has_the_value_that_torch_gives_it():
    codes = torch.tensor([[code for code in range(256) if code % 128 != 127]], dtype=torch.uint8)
    scales = torch.tensor([[0.3, 1e-6]])
    expected = codes.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(128)[:254]
    assert torch.equal(fp8.Fp8(codes, scales, 128).dense(), expected)


def test_quantizing_keeps_four_bits_of_each_weight_whatever_the_other_rows_hold():
    torch.manual_seed(0)
    weight = (torch.randn(4, 70) * torch.tensor([[1e-8], [1], [1e8], [0]])).bfloat16()
    error = (fp8.quantize(weight).dense() - weight).abs()
    assert (error <= weight.abs() / 16 + weight.abs().amax(1, keepdim=True) * 2**-18).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_read_as_its_values_and_stays_in_8_bits(layout, tmp_path):
    folder, plain = save_fp8(tmp_path, *LAYOUTS[layout])
    ours, expected = direct(folder), load_plain(plain).state_dict()
    assert ours.metadata.quantization == "fp8"
    for name, entry in ours.weights.entries.items():
        assert torch.equal(dense(entry.read()), expected[name]), name
        assert entry.format == "fp8" or not name.endswith(("_proj", "_proj.weight")), name
    check_equals_the_bridge(folder, dtype="bfloat16")


@pytest.mark.parametrize("layout", ["Qwen3 with experts", "Ministral 3"])
def test_transformers_dequantizes_the_tests_checkpoints_to_the_same_values(layout, tmp_path):
    folder, plain = save_fp8(tmp_path, *LAYOUTS[layout])
    theirs = load_as_saved(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    torch.testing.assert_close(theirs.state_dict(), load_plain(plain).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["int8", "int4", "nf4"])
def test_quantize_takes_the_values_of_fp8(kind, tmp_path):
    folder, _ = save_fp8(tmp_path)
    ours = direct(folder, quantize=kind)
    assert (ours.metadata.quantization, ours.weights.entry(UP).format) == (kind, kind)
    saved = dense(direct(folder).weights.entry(UP).read())
    assert (dense(ours.weights.entry(UP).read()) - saved).norm() < 0.12 * saved.norm()
    check_equals_the_bridge(folder, quantize=kind)


@pytest.mark.parametrize(
    ("settings", "scheme"),
    [
        ({"quant_method": "fp8", "fmt": "e4m3"}, fp8.Scheme((128, 128), True)),
        (compressed(strategy="block", block_structure=[128, 128]), fp8.Scheme((128, 128), True)),
        (compressed(rounds_inputs=False, strategy="tensor"), fp8.Scheme(None, False)),
        (blocks(128, 96), None),
        (blocks(128, 16), None),
        (BLOCKS | {"fmt": "e5m2"}, None),
        (BLOCKS | {"expert_dtype": "fp4"}, None),
        (compressed(strategy="channel", type="int"), None),
        (compressed(strategy="group", group_size=32), None),
        (BY_CHANNEL | {"kv_cache_scheme": {"num_bits": 8}}, None),
    ],
)
def test_only_plain_schemes_are_ours(settings, scheme):
    assert fp8.scheme_of(settings) == scheme


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda saved: saved.pop(f"{UP}_scale_inv"), "saved as FP8 codes, without their scales"),
        (
            lambda saved: saved.update({f"{UP}_scale_inv": torch.ones(2, 8)}),
            r"scales are not \[8, 2\] floats",
        ),
        (lambda saved: saved.update({UP: saved[UP][:8].clone()}), r"not \[256, 128\] FP8 codes"),
        (lambda saved: saved[UP].view(torch.uint8)[3, 5].fill_(0x7F), "one of its weights is NaN"),
    ],
    ids=["no scales", "other scales", "other codes", "NaN"],
)
def test_a_damaged_layer_is_refused_by_name(change, cause, tmp_path):
    folder, _ = save_fp8(tmp_path)
    change_tensors(folder, change)
    for load in (lambda: direct(folder).weights.entry(UP).read(), lambda: loaded_by_transformers(folder)):
        with pytest.raises(LoadError, match=f"cannot read {UP}: .*{cause}"):
            load()


def test_the_packed_experts_take_8_25_bits_a_weight(tmp_path):
    def packed_bytes(experts):
        sizes = {"moe_intermediate_size": 256, "num_experts": experts}
        folder, _ = save_fp8(tmp_path / str(experts), "qwen3_moe", blocks(128, 128), **sizes)
        return native_runner(loaded_by_transformers(folder))._model.weights._packer._used

    assert packed_bytes(5) - packed_bytes(4) == 2 * 3 * 128 * 256 * 8.25 / 8


QWEN3_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
QWEN3_32B |= {"num_attention_heads": 64, "num_key_value_heads": 8}
QWEN3_30B = {"num_hidden_layers": 48, "head_dim": 128}


@pytest.mark.parametrize(
    ("model_type", "sizes", "flags", "gibibytes"),
    [
        ("qwen3", QWEN3_32B, {}, "32.9"),
        ("qwen3", QWEN3_32B, {"quantize": "int4"}, "17.4"),
        ("qwen3", QWEN3_32B, {"backend": "generate"}, "61.0"),
        ("qwen3_moe", QWEN3_30B, {}, "29.9"),
    ],
)
def test_a_model_is_sized_as_it_will_be_held(model_type, sizes, flags, gibibytes, tmp_path, monkeypatch):
    config = AutoConfig.for_model(model_type, **sizes, dtype="bfloat16", quantization_config=blocks(128, 128))
    config.save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    monkeypatch.setattr(footprint, "available_memory", lambda: 2**30)
    with pytest.raises(StartupError, match=f"need at least {gibibytes} GiB.*give it more$"):
        direct(tmp_path, **flags)
