"""Sharded, every family that has a spec answers as transformers does, and each rank holds its share."""

import pytest

from tests.support.engines import backend_for
from tests.support.models.expert_loras import SETTINGS, save_lora
from tests.support.models.families import CASES, batched_adapters, random_family_model
from tests.support.models.family_table import NATIVE
from tests.support.models.reference import Reference
from tests.support.models.tokenizers import byte_level
from tests.support.ranks import weight_share

pytestmark = pytest.mark.usefixtures("rank_threads")


def check_mixed(backend, base, tunes):
    adapters = [None, *(backend.load(tune.folder, version) for version, tune in enumerate(tunes, 2))]
    pairs = zip([base, *tunes], adapters, strict=True)
    backend.check(*((answer, adapter) for tune, adapter in pairs for answer in tune.answers), new_tokens=8)


@pytest.mark.parametrize("name", NATIVE)
def test_two_ranks_mix_loras_with_the_base(families, name):
    with backend_for(families[name].folder, "--tensor-parallel", 2) as backend:
        check_mixed(backend, families[name], [families[adapter] for adapter in batched_adapters(name)])
    assert weight_share(families[name].folder, 2) <= 0.6


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe", "nemotron_h"])
def test_loras_on_experts_and_mixers_are_sharded(families, name, tmp_path):
    tune = save_lora(families[name].folder, tmp_path, **SETTINGS["whole"])
    with backend_for(families[name].folder, "--tensor-parallel", 2) as backend:
        check_mixed(backend, families[name], [tune])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("olmo3", {"num_attention_heads": 4, "num_key_value_heads": 2}),
        ("nemotron_h_dense", {"mamba_num_heads": 8, "n_groups": 2}),
        ("qwen3_5_text", {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "vocab_size": 301}),
    ],
)
def test_four_ranks_copy_the_key_heads_that_they_cannot_share(name, settings, tmp_path):
    (model := random_family_model(name, **settings)).save_pretrained(tmp_path)
    byte_level().save_pretrained(tmp_path)
    with backend_for(tmp_path, "--tensor-parallel", 4) as backend:
        backend.check((Reference(tmp_path, model).answer(CASES[0]), None), new_tokens=2)
