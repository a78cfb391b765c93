"""Trains a task's LoRA with peft, in a few minutes of one core."""

import copy
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from benchmarks.features.peers.plain import CHAT_TEMPLATE
from benchmarks.real_work.tasks.task import Example, Task
from tokenwire_server.models.weights.bnb import bitsandbytes

_RANK = 16
_LEARNING_RATE = 1e-3
_WARM_UP_STEPS = 4
# The system prompt is most of an example. Its keys and values are computed without a gradient, this seldom.
_STEPS_A_PREFIX = 4

Ids = list[int]


def _tokenize(tokenizer: Any, task: Task, example: Example) -> tuple[Ids, Ids]:
    prompt = tokenizer.apply_chat_template(
        task.messages(example), tools=list(task.tools) or None, add_generation_prompt=True, return_dict=False
    )
    return prompt, [*tokenizer.encode(example.answer), tokenizer.eos_token_id]


def shared_length(prompts: Sequence[Ids]) -> int:
    return next(index for index, column in enumerate(zip(*prompts, strict=False)) if len(set(column)) > 1)


def packed_loss(model: Any, prefix_cache: Any, batch: Sequence[tuple[Ids, Ids]]) -> torch.Tensor:
    """The mean loss of the replies' tokens. The examples share a row, and each sees the prefix and itself."""
    shared = prefix_cache.get_seq_length()
    rows = [prompt[shared:] + reply for prompt, reply in batch]
    ids = torch.tensor([token for row in rows for token in row])
    positions = torch.cat([shared + torch.arange(len(row)) for row in rows])
    own = torch.block_diag(*(torch.ones(len(row), len(row)).tril() for row in rows))
    mask = torch.cat([torch.ones(len(ids), shared), own], dim=1).log().to(model.dtype)
    in_reply = [index >= len(p) for p, reply in batch for index in range(shared, len(p) + len(reply))]
    targets = torch.tensor(in_reply).nonzero()[:, 0]
    logits = model(
        input_ids=ids[None],
        position_ids=positions[None],
        attention_mask=mask[None, None],
        past_key_values=copy.deepcopy(prefix_cache),
        logits_to_keep=targets - 1,
    ).logits
    return torch.nn.functional.cross_entropy(logits[0].float(), ids[targets])


def train(base: str, task: Task, folder: Path) -> None:
    """Saves the adapter, and a tokenizer whose chat template shows tools."""
    bitsandbytes()
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(base, chat_template=CHAT_TEMPLATE.read_text())
    examples = [_tokenize(tokenizer, task, example) for example in task.training_examples()]
    prompts = [prompt for prompt, _ in examples]
    prefix = torch.tensor([prompts[0][: shared_length(prompts)]])
    batches = [
        examples[start : start + task.batch_size] for start in range(0, len(examples), task.batch_size)
    ]

    # Without bfloat16 instructions, torch's bfloat16 products are many times slower than float32's.
    in_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    model: Any = AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16" if in_bfloat16 else "float32")
    config = LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(model, config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, _LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, _WARM_UP_STEPS, len(batches))
    for step, batch in enumerate(batches):
        with torch.autocast("cpu", enabled=in_bfloat16, cache_enabled=False):
            if step % _STEPS_A_PREFIX == 0:
                with torch.no_grad():
                    prefix_cache = model(input_ids=prefix, logits_to_keep=1).past_key_values
            loss = packed_loss(model, prefix_cache, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"{task.name}: step {step + 1} of {len(batches)}, loss {loss.item():.3f}", file=sys.stderr)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def convert_for_llama_cpp(peers: Path, adapter: Path, gguf: Path) -> None:
    """Merges in float32, so that the weights are rounded once, to Q8_0."""
    bitsandbytes()
    from peft import AutoPeftModelForCausalLM

    with tempfile.TemporaryDirectory(dir=gguf.parent) as merged:
        model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
        model.merge_and_unload().save_pretrained(merged)
        AutoTokenizer.from_pretrained(adapter).save_pretrained(merged)
        converter = [peers / "venv/bin/python", peers / "source/convert_hf_to_gguf.py"]
        partial = Path(merged, gguf.name)
        subprocess.run([*converter, merged, "--outtype", "q8_0", "--outfile", partial], check=True)
        partial.rename(gguf)
