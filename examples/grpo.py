"""GRPO with tokenwire's rollouts: a LoRA learns to answer in short words. It takes a few minutes on a CPU."""

from typing import Any

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

import tokenwire
import tokenwire.trl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPE = "float32"  # as the trainer computes
TOPICS = [
    "a lighthouse",
    "a violin",
    "a glacier",
    "an octopus",
    "a compass",
    "a volcano",
    "a bridge",
    "a kite",
]


def short_words(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """The share of each reply's words that have at most four characters."""
    replies = [message["content"].split() for (message,) in completions]
    return [sum(len(word) <= 4 for word in words) / max(1, len(words)) for words in replies]


def trainer_with(rollouts: Any, model: str = MODEL, **settings: Any) -> GRPOTrainer:
    usual: dict[str, Any] = {
        "output_dir": "grpo-run",
        "max_steps": 12,
        "learning_rate": 4e-3,
        "lr_scheduler_type": "constant",
        "num_generations": 8,
        "per_device_train_batch_size": 16,
        "max_completion_length": 48,
        "logging_steps": 1,
        "bf16": False,
        "activation_checkpointing": False,
        "report_to": "none",
    }
    rows = [{"prompt": [{"role": "user", "content": f"What is {topic}?"}]} for topic in TOPICS]
    return GRPOTrainer(
        model,
        reward_funcs=short_words,
        args=GRPOConfig(**usual | settings),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        rollout_func=rollouts,
    )


if __name__ == "__main__":
    with tokenwire.serve(MODEL, dtype=DTYPE) as client:
        trainer_with(tokenwire.trl.rollout_func(client)).train()
