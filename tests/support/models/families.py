"""Tiny checkpoints of the current model families and their LoRAs, each with transformers' answers.

A model is saved from the class that its release names. `NAME_lora` is `all-linear` on that class, as TRL
trains it, so a vision or audio tower has LoRA too.
"""

import zlib

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.models.family_configs import FAMILIES, SHORT_CONTEXT
from tests.support.models.fine_tunes import ATTENTION, PROJECTIONS, FineTune, peft
from tests.support.models.reference import NEW_TOKENS, STORY, Reference
from tests.support.models.tokenizers import byte_level

# A token is a byte. The second reply crosses SHORT_CONTEXT, and the chat starts beyond it.
CASES = [
    {"prompt": "def add(a, b):\n    return"},
    {"prompt": STORY[: SHORT_CONTEXT - NEW_TOKENS // 2]},
    {"messages": [{"role": "user", "content": STORY}]},
]
LANGUAGE_ONLY = r".*language_model.*\.(q|k|v|o|gate|up|down)_proj"
# name: (base, LoraConfig settings). "loader" names another class to load the base with.
ADAPTERS = {f"{name}_lora": (name, {}) for name in FAMILIES} | {
    # peft refuses all-linear on these, since it takes in Mamba's out_proj.
    "nemotron_h_lora": ("nemotron_h", {"target_modules": [*ATTENTION, "in_proj"]}),
    "nemotron_h_dense_lora": ("nemotron_h_dense", {"target_modules": [*ATTENTION, "in_proj", "up_proj"]}),
    "falcon_h1_lora": ("falcon_h1", {"target_modules": [*PROJECTIONS, "in_proj"]}),
    "gemma3_language_lora": ("gemma3", {"target_modules": LANGUAGE_ONLY}),
    "gemma4_e_language_lora": ("gemma4_e", {"target_modules": LANGUAGE_ONLY}),
    "qwen3_5_language_lora": ("qwen3_5", {"target_modules": LANGUAGE_ONLY}),
    "qwen3_5_causal_lora": ("qwen3_5", {"loader": "AutoModelForCausalLM"}),
    "glm4_moe_attention_lora": ("glm4_moe", {"target_modules": ATTENTION}),
    "qwen3_moe_attention_lora": ("qwen3_moe", {"target_modules": ATTENTION}),
    "gpt_oss_experts_lora": (
        "gpt_oss",
        {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]},
    ),
}
_FINAL_NORMS = ("norm", "norm_f", "final_layernorm", "embedding_norm", "final_norm")
_LOGIT_GAIN = 3.0
_LEAST_GAP = 0.005  # between the two best logits: hundreds of times the rounding error
_SEEDS = 16


def batched_adapters(name):
    """The names of a family's LoRAs."""
    return [adapter for adapter, (base, _) in ADAPTERS.items() if base == name]


@torch.no_grad()
def random_family_model(name, seed=0, **text_settings):
    """A model in which every weight of the decoder matters. `text_settings` change the decoder's config."""
    family = FAMILIES[name]
    torch.manual_seed(zlib.crc32(name.encode()) + seed)
    maker = AutoModelForImageTextToText if family.multimodal else AutoModelForCausalLM
    config = family.config(**text_settings)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}  # which take any sizes
    model = maker.from_config(config, dtype=torch.float32, **eager)
    for path, module in model.named_modules():
        randomize(module, is_table=isinstance(module, torch.nn.Embedding) or path == "lm_head")
        if path.endswith("post_feedforward_layernorm"):  # or normalised attention drowns the latest token
            module.weight.add_(2.0)
    for module in model.get_decoder().modules():
        # Gemma 4 leaves the scale of its scores to this norm. Unscaled, they would amplify every rounding.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "k_norm"):
            module.k_norm.weight.mul_(module.head_dim**-0.5)
    # Mixed signs keep a tied head from repeating its input, and a wide spread makes near-ties rare.
    decoder, gain = model.get_decoder(), _LOGIT_GAIN / family.logit_scale
    if norms := [getattr(decoder, name) for name in _FINAL_NORMS if hasattr(decoder, name)]:
        norms[-1].weight.normal_(std=gain)
    else:
        model.get_output_embeddings().weight.mul_(gain)
    return model.eval().requires_grad_(False)


def randomize(module, is_table):
    for name, parameter in module.named_parameters(recurse=False):
        if is_table:
            parameter.normal_(std=0.1)
        elif name == "sinks":
            parameter.normal_(mean=2.0)
        elif name.endswith("bias") and name != "dt_bias":
            parameter.normal_(std=0.1)
        elif "Norm" in type(module).__name__ or parameter.ndim < 2:
            parameter.add_(0.2 * torch.randn_like(parameter))
        else:  # linear layers, convolutions, routers and stacked experts
            parameter.normal_(std=1.3 / parameter.shape[-1] ** 0.5)
    for name, buffer in module.named_buffers(recurse=False):
        if name in ("e_score_correction_bias", "layer_scalar"):
            buffer.add_(0.1 * torch.randn_like(buffer))


def load_as_saved(folder, loader=None, **options):
    """In float32 with eager attention; by default, as the class that saved it."""
    name = loader or AutoConfig.from_pretrained(folder).architectures[0]
    return getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    )


@torch.no_grad()
def random_lora(base, seed=0, loader=None, **settings):
    torch.manual_seed(seed)
    defaults = {"task_type": "CAUSAL_LM", "r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
    model = peft.get_peft_model(load_as_saved(base, loader), peft.LoraConfig(**defaults | settings))
    for parameter in model.parameters():  # in place of training: a fresh adapter changes nothing
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def _is_telling(answer):
    """Whole, varied, and free of near-ties."""
    token_ids = answer.token_ids
    return len(token_ids) == NEW_TOKENS and len(set(token_ids)) > 3 and answer.least_gap > _LEAST_GAP


class Families:
    """FineTunes by name, each built on first use from the first seed whose answers are telling."""

    def __init__(self, root):
        self._root = root
        self._built = {}

    def __getitem__(self, name):
        if name not in self._built:
            self._built[name] = self._build(name)
        return self._built[name]

    def _build(self, name):
        folder = self._root / name
        base = self[ADAPTERS[name][0]] if name in ADAPTERS else None
        for seed in range(_SEEDS):
            if base:
                model = random_lora(base.folder, seed, **ADAPTERS[name][1])
            else:
                model = random_family_model(name, seed)
                byte_level().save_pretrained(folder)
            model.save_pretrained(folder)
            reference = Reference(base.folder if base else folder, model)
            answers = [reference.answer(case) for case in CASES]
            if all(map(_is_telling, answers)):
                assert not base or answers[0].logprobs != base.answers[0].logprobs, "the adapter does nothing"
                return FineTune(folder, answers, CASES)
        raise AssertionError(f"no seed gives {name} clear answers")
