"""gpt-oss with MXFP4 experts answers on every path as it does when transformers dequantizes it."""

from functools import cache, partial

import pytest
import torch

from tests.support.checks import run_check
from tests.support.loads import CONTEXT, check_same_bits
from tests.support.models.families import CASES
from tests.support.models.fine_tunes import ATTENTION, FineTune, peft
from tests.support.models.mxfp4 import load_dequantized, load_packed, save_mxfp4
from tests.support.models.reference import Reference
from tests.support.runners import native_runner, random_updates
from tests.support.server import Server
from tokenwire_server.api.errors import LoadError, StartupError
from tokenwire_server.api.request import Adapter
from tokenwire_server.config.reading import read_config
from tokenwire_server.models import weights
from tokenwire_server.models.weights.mxfp4 import Mxfp4

STACK = "model.layers.1.mlp.experts.down_proj"
LORAS = {
    "attention": {"target_modules": ATTENTION},
    "experts": {
        "target_modules": ATTENTION,
        "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    },
    "saved experts": {"target_modules": ATTENTION, "modules_to_save": ["layers.1.mlp.experts"]},
}


def fine_tune(folder, base, model):
    reference = Reference(base, model)
    return FineTune(folder, [reference.answer(case) for case in CASES], CASES)


@pytest.fixture(scope="module")
def tunes(tmp_path_factory):
    base = save_mxfp4(tmp_path_factory.mktemp("mxfp4"))
    tunes = {"base": fine_tune(base, base, load_dequantized(base))}
    for name, settings in LORAS.items():
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
        model, folder = peft.get_peft_model(load_dequantized(base), config), tmp_path_factory.mktemp(name)
        for path, parameter in model.named_parameters():
            if "modules_to_save" in path:
                parameter.data.mul_(0.5)
        model.save_pretrained(folder)
        tunes[name] = fine_tune(folder, base, model.eval())
        assert tunes[name].answers != tunes["base"].answers
    return tunes


@pytest.fixture
def never_dequantized(monkeypatch):
    dense = Mxfp4.dense
    monkeypatch.setattr(
        Mxfp4, "dense", lambda own: dense(own) if own.codes.ndim == 2 else pytest.fail("a stack")
    )


@pytest.mark.usefixtures("never_dequantized")
@pytest.mark.parametrize("name", ["base", "attention"])
def test_the_native_runner_never_dequantizes_a_stack(tunes, name):
    with Server(tunes[name].folder, "--dtype", "float32") as server:
        tunes[name].check(server.client.generate)
    with Server(tunes[name].folder) as server:
        info = server.client.info()
    assert (info.runner, info.quantization, info.dtype) == ("native", "mxfp4", "bfloat16")


@pytest.mark.usefixtures("never_dequantized")
def test_a_named_adapter_sits_on_it(tunes):
    flags = ("--dtype", "float32", "--adapter", f"tuned={tunes['attention'].folder}")
    with Server(tunes["base"].folder, *flags) as server:
        tunes["attention"].check(partial(server.client.generate, adapter="tuned"))
        tunes["base"].check(server.client.generate)


@pytest.mark.parametrize("name", ["experts", "saved experts"])
def test_an_adapter_that_changes_the_experts_sits_on_it(tunes, name):
    with Server(tunes[name].folder, "--dtype", "float32") as server:
        tunes[name].check(server.client.generate)


@pytest.mark.parametrize("flags", ["--runner torch", "--backend generate"])
def test_other_paths_dequantize_it_and_say_so(tunes, flags, caplog):
    with Server(tunes["attention"].folder, "--dtype", "float32", *flags.split()) as server:
        tunes["attention"].check(server.client.generate)
    assert "the quantized weights are dequantized" in caplog.text


def test_dequantizing_is_refused_without_the_memory(tunes, monkeypatch):
    monkeypatch.setattr(weights, "available_memory", lambda: 1000)
    with pytest.raises(StartupError, match="no kernel in use can read them in this format; they need"):
        Server(tunes["base"].folder, "--backend", "generate")


@pytest.mark.parametrize(
    ("name", "flags"), [("attention", "--runner native"), ("attention", "--runner torch"), ("experts", "")]
)
def test_check_passes(tunes, name, flags, capsys):
    config = read_config(["--model", str(tunes[name].folder), "--dtype", "float32", *flags.split()], {})
    assert run_check(config), capsys.readouterr().out


def test_no_load_changes_a_bit(tunes):
    runner_with = cache(partial(native_runner, load_packed(tunes["base"].folder), CONTEXT))
    runner = runner_with(1)
    torch.manual_seed(0)
    check_same_bits(runner_with, [None, Adapter(1, runner.prepare(random_updates(runner.layers(), 3)))])


def test_the_packed_experts_take_4_25_bits_a_weight(tmp_path):
    def packed_bytes(experts):
        settings = {"hidden_size": 512, "intermediate_size": 512, "num_local_experts": experts}
        model = load_packed(save_mxfp4(tmp_path / str(experts), **settings))
        return native_runner(model)._model.weights._packer._used

    weights, biases = 2 * 3 * 512 * 512, 2 * 3 * 512  # of one expert in each of two layers
    assert packed_bytes(3) - packed_bytes(2) == weights * 4.25 / 8 + biases * 4


def test_a_stack_that_was_saved_in_floats_loads_beside_the_others(tunes, tmp_path):
    def to_floats(tensors):
        del tensors[f"{STACK}_blocks"], tensors[f"{STACK}_scales"]
        tensors[STACK] = dense.bfloat16()

    dense = load_dequantized(tunes["base"].folder).get_parameter(STACK)
    with Server(save_mxfp4(tmp_path, to_floats), "--dtype", "float32", "--runner", "native") as server:
        tunes["base"].check(server.client.generate)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.pop(f"{STACK}_scales"),
        lambda tensors: tensors.update({f"{STACK}_scales": tensors[f"{STACK}_scales"].float()}),
        lambda tensors: tensors.update({f"{STACK}_scales": tensors[f"{STACK}_scales"][:3].clone()}),
    ],
    ids=["no scales", "float scales", "too few scales"],
)
def test_another_layout_is_refused(tmp_path, change):
    with pytest.raises(LoadError, match="quantized with mxfp4"):
        load_packed(save_mxfp4(tmp_path, change))
