"""Tiny random models, saved as people save theirs."""

import json
import shutil
import zlib
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests.support.models import scripted
from tests.support.models.tokenizers import byte_level

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 256


def random_model(model_type, **settings):
    """Two layers in which every parameter matters. Stock initialisation hides a skipped bias or norm."""
    torch.manual_seed(zlib.crc32(model_type.encode()))
    shape = {
        "vocab_size": 260,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    config = AutoConfig.for_model(model_type, **(shape | settings))
    loader = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = loader.from_config(config, dtype=torch.float32, attn_implementation="eager")
    model.eval().requires_grad_(False)
    gains = []
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(std=0.15)
        else:
            parameter.add_(0.2 * torch.randn_like(parameter))
            gains += [parameter] if name.endswith("weight") else []
    # Mixed signs keep a tied head from repeating its input, and a wide spread makes near-ties rare.
    gains[-1].normal_(std=3)
    return model


def save_random(folder, model_type, dtype=torch.float32, shard_size="1GB", **settings):
    random_model(model_type, **settings).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    byte_level().save_pretrained(folder)


def with_settings(source, folder, **settings):
    """A copy of a checkpoint with this generation_config.json."""
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def save_resized(folder):
    tokenizer = byte_level()
    tokenizer.add_tokens(["<tool>", "</tool>"])
    model = random_model("llama")
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight[260:262].normal_(std=0.2)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


GEMMA2 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 8,
    "sliding_window": 16,
    "attn_logit_softcapping": 5.0,
    "final_logit_softcapping": 30.0,
}
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
}
T5 = {
    "d_kv": 8,
    "d_ff": 96,
    "num_hidden_layers": 3,
    "num_decoder_layers": 2,
    "pad_token_id": 2,
    "decoder_start_token_id": 2,
}
RECIPES = {
    "llama": partial(save_random, model_type="llama"),
    "hybrid": partial(save_random, model_type="qwen3_5_text", head_dim=16, **scripted.HYBRID),
    "gemma2": partial(save_random, model_type="gemma2", **GEMMA2),
    "qwen2": partial(save_random, model_type="qwen2", tie_word_embeddings=True),
    "qwen3": partial(save_random, model_type="qwen3", head_dim=32, dtype=torch.bfloat16),
    "mistral": partial(save_random, model_type="mistral", sliding_window=32, shard_size="100KB"),
    "gpt2": partial(save_random, model_type="gpt2"),
    "bart": partial(save_random, model_type="bart", forced_eos_token_id=None, **BART),
    "t5": partial(save_random, model_type="t5", feed_forward_proj="gated-gelu", **T5),
    "resized": save_resized,
    "scripted": scripted.save_scripted,
    "scripted_sentencepiece": scripted.save_scripted_sentencepiece,
}


class Checkpoints:
    """Folders by name, each built on first use. Tests that change one work on a copy."""

    def __init__(self, root):
        self._root = root

    def __getitem__(self, name):
        folder = self._root / name
        if not folder.exists():
            RECIPES[name](folder)
        return folder
