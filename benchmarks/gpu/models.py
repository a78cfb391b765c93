"""Writes random weights, a tokenizer and LoRAs in the shape of a real model, without building that model."""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.gpu.options import read_options, saved_model, shape_of
from benchmarks.gpu.shapes import CONTEXT, LORA_RANK, SavedModel, Shape
from benchmarks.harness.random_adapter import save_random_adapter
from benchmarks.harness.random_weights import mark_as_nf4, nf4_parts, noise

_WRITERS = 8
_EMBEDDING_GAIN = 2**16  # so that a token's embedding outweighs all that the layers add to it
_LEAD = 8  # of the next id's logit, in standard deviations; the best of 128,256 others has about 4.5


def save(model: SavedModel, shape: Shape, device: str, counts_up: bool = False) -> None:
    """If it `counts_up`, the likeliest token is the id after the last. A step costs the same either way."""
    sizes = asdict(shape)
    is_nf4 = sizes.pop("is_nf4")
    config = LlamaConfig(**sizes, max_position_embeddings=CONTEXT, bos_token_id=0, eos_token_id=1)
    config.update({"architectures": ["LlamaForCausalLM"], "dtype": torch.bfloat16})
    config.save_pretrained(model.folder)
    _tokenizer(config.vocab_size).save_pretrained(model.folder)
    torch.manual_seed(0)
    _save_weights(model.folder, config, device, is_nf4, counts_up)
    for folder in model.loras.values():
        save_random_adapter(folder, str(model.folder), LORA_RANK)
    if is_nf4:
        mark_as_nf4(model.folder)
    model.stamp.touch()


def _save_weights(folder: Path, config: LlamaConfig, device: str, is_nf4: bool, counts_up: bool) -> None:
    """A file for each layer. The device draws the next layer while threads write the earlier ones."""
    with torch.device("meta"):
        skeleton = LlamaForCausalLM(config)
    layers = defaultdict[str, dict[str, torch.Size]](dict)
    for name, parameter in skeleton.named_parameters():
        layers["-".join(name.split(".")[:3])][name.removesuffix(".weight")] = parameter.shape

    ends = _counting_ends(config, device) if counts_up else {}

    def parts(path: str, size: torch.Size) -> dict[str, torch.Tensor]:
        if path in ends:
            return {"weight": ends.pop(path)}
        weight = torch.ones(size, dtype=torch.bfloat16) if len(size) == 1 else noise(*size, device=device)
        return nf4_parts(weight) if is_nf4 and path.endswith("_proj") else {"weight": weight}

    files: dict[str, str] = {}
    writes = []
    with ThreadPoolExecutor(_WRITERS) as pool:
        for layer, sizes in layers.items():
            tensors = {f"{p}.{name}": part for p in sizes for name, part in parts(p, sizes[p]).items()}
            files |= dict.fromkeys(tensors, file := f"{layer}.safetensors")
            writes.append(pool.submit(save_file, tensors, folder / file, {"format": "pt"}))
    for write in writes:
        write.result()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _counting_ends(config: LlamaConfig, device: str) -> dict[str, torch.Tensor]:
    """A random embedding and LM head, where each row of the head leans towards the id before it."""
    embedding, head = (noise(config.vocab_size, config.hidden_size, device=device) for _ in range(2))
    before = torch.nn.functional.normalize(embedding.roll(1, 0))
    head += before * (_LEAD * head.std() - (head * before).sum(1, keepdim=True))
    return {"model.embed_tokens": embedding.mul_(_EMBEDDING_GAIN), "lm_head": head}


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Every row of the model is a token, so that sampling costs what it does with the real one."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{index}" for index in range(len(tokens), size)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


if __name__ == "__main__":
    options = read_options()
    save(saved_model(options), shape_of(options), options.device, counts_up=True)
