"""Saves random bfloat16 weights in the shape of a real model. Usage: random_models FOLDER TOKENIZER

The folder's name chooses the shape. TOKENIZER names a real one, since the peers' converters need that.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_SHAPES: dict[str, dict[str, Any]] = {
    "random-gemma3-270m": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "max_position_embeddings": 32768,
    },
    "random-qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 32768,
    },
    "random-pythia-160m": {
        "model_type": "gpt_neox",
        "vocab_size": 50304,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "tie_word_embeddings": False,
    },
    # 1.04 billion parameters, of which a token uses 0.44.
    "random-qwen3-moe-1b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
        "max_position_embeddings": 32768,
    },
}


def save_random_model(folder: Path, tokenizer_source: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_source)
    settings: dict[str, Any] = {"tie_word_embeddings": True, **_SHAPES[folder.name]}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    # Every row gets a token. A server could otherwise skip most of the logits when it samples.
    path = folder / "tokenizer.json"
    saved = json.loads(path.read_bytes())
    saved["model"]["vocab"] |= {f"filler{n}": n for n in range(len(tokenizer), settings["vocab_size"])}
    path.write_text(json.dumps(saved))


if __name__ == "__main__":
    save_random_model(Path(sys.argv[1]), sys.argv[2])
