"""Adapters and quantized models, each with the answers that it gave before it was saved."""

import copy
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BitsAndBytesConfig,
)

from tests.support.devices import DEVICE
from tests.support.models.reference import INPUTS, Reference
from tokenwire_server.hf.quantized.bnb_layers import is_quantized
from tokenwire_server.models.weights.bnb import bitsandbytes

with suppress(ModuleNotFoundError):  # only the quantized ones need it
    bitsandbytes()

import peft

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROJECTIONS = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
NEW_TOKENS = ["<tool>", "</tool>"]
CASES = INPUTS[2:5]
QUANTIZATIONS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}


def load(folder, quantization=None, dtype="float32"):
    """It quantizes where the server does, since devices round a few codes differently."""
    device = DEVICE if quantization and bitsandbytes() else "cpu"
    options = (
        {"quantization_config": BitsAndBytesConfig(**QUANTIZATIONS[quantization])} if quantization else {}
    )
    seq2seq = AutoConfig.from_pretrained(folder).is_encoder_decoder
    model = (AutoModelForSeq2SeqLM if seq2seq else AutoModelForCausalLM).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", device_map=device, **options
    )
    return model.requires_grad_(False)


def dequantize(model):
    """Swap each quantized layer for a float32 one with the same values. Call it before any forward pass."""
    for path, module in list(model.named_modules()):
        if not is_quantized(module):
            continue
        bnb = bitsandbytes()
        if isinstance(module, bnb.nn.Linear4bit):
            # As one row, since the CPU kernel misreads blocks that run across rows.
            state = copy.copy(module.weight.quant_state)
            state.shape = torch.Size((1, state.shape.numel()))
            weight = bnb.functional.dequantize_4bit(module.weight.data, state).view(module.out_features, -1)
        else:
            weight = bnb.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
        dense = torch.nn.Linear(module.in_features, module.out_features)
        dense.weight, dense.bias = torch.nn.Parameter(weight, requires_grad=False), module.bias
        model.set_submodule(path, dense)
    return model


@dataclass(frozen=True)
class Recipe:
    base: str
    settings: dict = field(default_factory=dict)
    kind: str = "LoraConfig"
    new_tokens: bool = False


def lora(base="llama", new_tokens=False, **settings):
    return Recipe(
        base, {"r": 8, "lora_alpha": 16, "target_modules": PROJECTIONS, **settings}, new_tokens=new_tokens
    )


RECIPES = {
    "lora": lora(lora_dropout=0.1),
    "rslora": lora(
        use_rslora=True,
        lora_alpha=8,
        rank_pattern={"q_proj": 16, "down_proj": 4},
        alpha_pattern={"layers.0.self_attn.q_proj": 32, "v_proj": 4},
    ),
    "dora": lora(use_dora=True),
    "head": lora(target_modules=["v_proj", "lm_head"]),
    "gemma2_lora": lora("gemma2", target_modules=ATTENTION),
    "gpt2_dora": lora("gpt2", target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, use_dora=True),
    "biases": lora("qwen2", target_modules=["q_proj", "v_proj"], bias="all", lora_bias=True),
    "dora_with_bias": lora("qwen2", use_dora=True, layers_to_transform=[1]),
    "tied_head": lora("qwen2", target_modules=["q_proj", "lm_head"]),
    "new_tokens": lora(
        new_tokens=True, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"]
    ),
    "resized_only": lora(new_tokens=True, target_modules=["q_proj"]),
    "saved_tied_head": lora("qwen2", modules_to_save=["lm_head", "norm"], target_modules=["q_proj"]),
    "token_rows": lora(
        "qwen2", new_tokens=True, target_modules=["q_proj"], trainable_token_indices=[105, 260, 261]
    ),
    "pissa": lora(init_lora_weights="pissa"),
    "olora": lora(init_lora_weights="olora"),
    "qlora": lora("nf4"),
    "qdora": lora("fp4", use_dora=True),
    "embedding_lora": lora(target_modules=["embed_tokens", "q_proj"]),
    "ia3": Recipe("llama", kind="IA3Config"),
    "prompt_tuning": Recipe("llama", {"num_virtual_tokens": 4}, "PromptTuningConfig"),
}
ENCODER_DECODER_RECIPES = {
    "t5_lora": lora("t5", target_modules="all-linear"),
    "t5_dora": lora("t5", target_modules=["k", "v", "wi_1", "lm_head"], use_dora=True),
    "t5_ia3": Recipe("t5", kind="IA3Config"),
    "bart_dora": lora("bart", target_modules=["q_proj", "v_proj", "fc2"], use_dora=True),
}
_ALL_RECIPES = RECIPES | ENCODER_DECODER_RECIPES


@dataclass(frozen=True)
class FineTune:
    folder: Path
    answers: list  # one for each case
    cases: list = field(default_factory=lambda: CASES)

    def check(self, ask):
        for case, answer in zip(self.cases, self.answers, strict=True):
            answer.check(ask(**case, temperature=0, max_new_tokens=len(answer.token_ids), top_logprobs=0))


class FineTunes:
    """By name, each built on first use. A full checkpoint's name gives it with its answers."""

    def __init__(self, root, checkpoints):
        self._root = root
        self._checkpoints = checkpoints
        self._built = {}

    def __getitem__(self, name):
        if name not in self._built:
            folder = self._root / name
            if name in _ALL_RECIPES:
                model = self._train(folder, _ALL_RECIPES[name])
            elif name in QUANTIZATIONS:
                model = load(self._checkpoints["llama"], name)
                model.save_pretrained(folder)
                AutoTokenizer.from_pretrained(self._checkpoints["llama"]).save_pretrained(folder)
                model = dequantize(load(folder))
            else:
                folder = self._checkpoints[name]
                model = load(folder)
            has_tokenizer = (folder / "tokenizer.json").exists()
            reference = Reference(folder if has_tokenizer else self[_ALL_RECIPES[name].base].folder, model)
            answers = [reference.answer(case) for case in CASES]
            if name in _ALL_RECIPES:
                base = self[_ALL_RECIPES[name].base].answers
                assert [a.token_ids for a in answers] != [a.token_ids for a in base], (
                    "the adapter does nothing"
                )
            self._built[name] = FineTune(folder, answers)
        return self._built[name]

    def _train(self, folder, recipe):
        base = self[recipe.base].folder
        torch.manual_seed(zlib.crc32(folder.name.encode()))
        model = dequantize(load(base))
        model.is_loaded_in_4bit = False
        if recipe.new_tokens:
            tokenizer = AutoTokenizer.from_pretrained(base)
            tokenizer.add_tokens(NEW_TOKENS)
            tokenizer.save_pretrained(folder)
            model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
            for table in (model.get_input_embeddings(), model.get_output_embeddings()):
                table.weight.data[-len(NEW_TOKENS) :].normal_(std=0.2)
        if "init_lora_weights" in recipe.settings:
            model.to(DEVICE)  # the server decomposes the base again there, and each device rounds its own way
        task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
        config = getattr(peft, recipe.kind)(task_type=task, **recipe.settings)
        model = peft.get_peft_model(model, config).cpu()
        # In place of training. A fresh adapter changes nothing, and so would prove nothing.
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data + 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        return model.eval()
