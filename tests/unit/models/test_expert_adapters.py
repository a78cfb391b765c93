"""LoRA on experts and routers, against peft. tests/families has every family."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, normalize

from tests.support.models.expert_loras import (
    SETTINGS,
    STACKS,
    adapter_flags,
    answered,
    check_together,
    save_lora,
)
from tests.support.models.families import CASES, load_as_saved, random_family_model
from tests.support.models.fine_tunes import peft
from tests.support.models.tokenizers import byte_level
from tests.support.server import Server
from tokenwire_server.api.errors import LoadError
from tokenwire_server.hf.lora.hooks import adaptable_layers
from tokenwire_server.hf.lora.opening import open_adapter
from tokenwire_server.hf.lora.plain import read_plain
from tokenwire_server.models.files.source import Source

ONE_CASE = CASES[:1]
WEIGHTS = "adapter_model.safetensors"


def save_base(name, folder):
    model = random_family_model(name)
    model.save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return answered(folder, folder, model, ONE_CASE)


def save_per_expert(base, folder):
    """As peft saved a LoRA under transformers 4, with the answers that it now gives."""
    model, rank, tensors = load_as_saved(base), 4, {}
    hidden, inner = model.config.hidden_size, model.config.moe_intermediate_size
    shapes = {"gate": (model.config.num_experts, hidden)}
    for expert in range(model.config.num_experts):
        shapes |= {f"experts.{expert}.{name}": (inner, hidden) for name in ("gate_proj", "up_proj")}
        shapes[f"experts.{expert}.down_proj"] = (hidden, inner)
    torch.manual_seed(0)
    for layer in range(model.config.num_hidden_layers):
        for name, (outputs, inputs) in shapes.items():
            path = f"base_model.model.model.layers.{layer}.mlp.{name}"
            tensors[f"{path}.lora_A.weight"] = 0.1 * torch.randn(rank, inputs)
            tensors[f"{path}.lora_B.weight"] = 0.1 * torch.randn(outputs, rank)
    peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        target_modules=["gate", "gate_proj", "up_proj", "down_proj"],
        base_model_name_or_path=str(base),
    ).save_pretrained(folder)
    save_file(tensors, folder / WEIGHTS)
    return answered(base, folder, peft.PeftModel.from_pretrained(model, folder), ONE_CASE)


@pytest.fixture(scope="module")
def tunes(tmp_path_factory):
    root = tmp_path_factory.mktemp("experts")
    base = save_base("qwen3_moe", root / "base")
    loras = {kind: save_lora(base.folder, root / kind, ONE_CASE, **SETTINGS[kind]) for kind in SETTINGS}
    return {"": base, **loras, "per_expert": save_per_expert(base.folder, root / "per_expert")}


@pytest.mark.parametrize("flag", ["--runner=native", "--runner=torch", "--backend=generate"])
def test_named_adapters_mix_with_the_base(tunes, flag):
    with Server(tunes[""].folder, flag, *adapter_flags(tunes)) as server:
        check_together(server, tunes)


def test_as_the_model_it_is_batched_and_shares_its_base(tunes):
    served = {"": tunes["per_expert"], "other": tunes["whole"]}
    with Server(served[""].folder, *adapter_flags(served)) as server:
        assert server.client.info().runner == "native"
        check_together(server, served)


@pytest.mark.parametrize(
    ("kind", "changes", "dropped", "cause"),
    [
        ("whole", {}, "1.mlp.experts.base_layer", "no tensors for model.layers.1.mlp.experts.gate_up_proj"),
        ("whole", {}, "0.mlp.gate", "no tensors for model.layers.0.mlp.gate.weight"),
        ("whole", {"target_parameters": STACKS}, None, "tensors for model.layers.0.mlp.gate, which"),
        ("first", {"target_parameters": ["down_proj"]}, None, r"down_proj.lora_A.weight has shape \(12, 128"),
        ("first", {"r": 4}, None, r"need \(16, 128\)"),
        ("first", {"use_dora": True}, None, "no DoRA or LoRA bias for a parameter"),
        ("per_expert", {}, "experts.2.up_proj", "no tensors for model.layers.0.mlp.experts.2.up_proj"),
        ("per_expert", {"use_rslora": True}, None, "for each expert and sets use_rslora"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(tunes, tmp_path, kind, changes, dropped, cause):
    folder = shutil.copytree(tunes[kind].folder, tmp_path / kind)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    tensors = load_file(tunes[kind].folder / WEIGHTS)
    save_file({name: t for name, t in tensors.items() if f".{dropped}." not in name}, folder / WEIGHTS)
    with pytest.raises(LoadError, match=cause):
        read_plain(open_adapter(Source.find(str(folder))), adaptable_layers(random_family_model("qwen3_moe")))


@pytest.mark.parametrize("logits", [lambda x, w: x @ w.T, lambda x, w: linear(x, normalize(w))])
def test_a_router_whose_logits_are_no_plain_linear_call_takes_no_adapter(logits):
    model = random_family_model("qwen3_moe")
    router = model.model.layers[0].mlp.gate
    router.forward = lambda hidden_states: logits(hidden_states, router.weight)
    assert [path for path in adaptable_layers(model) if path.endswith(".gate")] == ["model.layers.1.mlp.gate"]
