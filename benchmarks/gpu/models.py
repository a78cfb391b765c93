"""Random weights in the shapes of real models."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.random_adapter import save_random_adapter

_COMMON = {"intermediate_size": 14336, "num_key_value_heads": 8, "bos_token_id": 0, "eos_token_id": 1}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "head_dim": 128,
    },
    "gemma-2-9b": {
        "model_type": "gemma2",
        "vocab_size": 256000,
        "hidden_size": 3584,
        "num_hidden_layers": 42,
        "num_attention_heads": 16,
        "head_dim": 256,
    },
}
_TINY = {
    "vocab_size": 1024,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 16,
}
CONTEXT = 8192
TOKEN_IDS = range(2, 1000)  # ordinary tokens, at every size
_LORA_RANK = 16
_WEIGHT_BYTES = "weight_bytes"  # written last


@dataclass(frozen=True)
class SavedModel:
    """A folder with a random model and a LoRA for it. Both are kept, since saving takes a minute."""

    root: Path

    @property
    def folder(self) -> Path:
        return self.root / "model"

    @property
    def lora(self) -> Path:
        return self.root / "lora"

    @property
    def weight_bytes(self) -> int:
        """What one token reads."""
        return int((self.root / _WEIGHT_BYTES).read_text())

    @property
    def is_whole(self) -> bool:
        return (self.root / _WEIGHT_BYTES).exists()

    def save(self, shape: str, device: str, tiny: bool) -> None:
        weight_bytes = _save_random_model(self.folder, shape, device, tiny)
        save_random_adapter(self.lora, str(self.folder), _LORA_RANK)
        (self.root / _WEIGHT_BYTES).write_text(str(weight_bytes))


def _save_random_model(folder: Path, name: str, device: str, tiny: bool) -> int:
    """Returns the bytes of weights that one token reads."""
    settings: dict[str, Any] = _COMMON | SHAPES[name] | (_TINY if tiny else {})
    config = AutoConfig.for_model(**settings, max_position_embeddings=CONTEXT)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None  # so that every engine goes to the limit
    model.save_pretrained(folder, max_shard_size="4GB")
    _tokenizer(config.vocab_size).save_pretrained(folder)
    looked_up = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    return int(sum(parameter.nbytes for parameter in model.parameters()) - looked_up)


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Every row of the model is a token, so that sampling costs what it does with the real one."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{index}" for index in range(len(tokens), size)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
