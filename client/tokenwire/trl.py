"""Rollouts for TRL's GRPOTrainer. Everything comes from the trainer, so neither torch nor TRL is imported."""

import os
import random
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tokenwire._client import Client
from tokenwire._errors import TokenwireError

__all__ = ["rollout_func"]

# The trainer's generation_kwargs that a request takes under the same name, each with its neutral value. All
# are always sent, so that no default of the server's applies.
_SAMPLING = {
    "max_new_tokens": None,
    "min_new_tokens": 0,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
}
_TRANSLATED = ("do_sample", "eos_token_id", "suppress_tokens")
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "cache_implementation", "use_cache")
_UNLOAD_SECONDS = 30


def rollout_func(
    client: Client, folder: str | os.PathLike[str] | None = None
) -> Callable[[list[Any], Any], dict[str, Any]]:
    """Returns the `rollout_func` of a `GRPOTrainer` that trains a LoRA on the model that `client` serves.

    Each batch of rollouts loads the trainer's present adapter, and unloads it afterwards. The adapter passes
    through `folder`, by default the temporary one, which must be within the server's --adapter-root.
    """
    if not isinstance(client, Client):
        raise TypeError(f"client must be a tokenwire.Client, not {type(client).__name__}")

    def rollouts(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        model = _lora_model(trainer)
        options = _options(trainer)
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        if images:
            raise ValueError("tokenwire's rollouts take no images")
        _warn_of_another_base(client, model, trainer)
        # The trainer seeds Python's generator, for each process, and restores it with a checkpoint.
        inputs = [{"token_ids": ids, "seed": random.getrandbits(63)} for ids in prompt_ids]
        with _loaded(client, model, folder) as adapter:
            replies = client.generate_many(inputs, adapter=adapter, progress=False, **options)
        if overridden := replies[0].summary.overridden:
            raise ValueError(f"the server's [fixed] table overrides the trainer's {', '.join(overridden)}")
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [list(reply.token_ids) for reply in replies],
            "logprobs": [[entry.logprob for entry in reply.logprobs] for reply in replies],
        }

    return rollouts


def _lora_model(trainer: Any) -> Any:
    """The trainer's peft model. Raises if tokenwire cannot make this trainer's rollouts."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    adapters = [model.peft_config[name] for name in model.active_adapters] if _is_peft(model) else []
    deepspeed = trainer.accelerator.state.deepspeed_plugin
    refusals = {
        "need a model with one active LoRA; give the trainer a peft_config": (
            [adapter.peft_type for adapter in adapters] != ["LORA"]
        ),
        "cannot go with use_vllm": trainer.use_vllm,
        "have one turn, and so cannot go with tools or an environment": (
            trainer.tools or trainer.environment_factories
        ),
        "cannot gather an adapter that FSDP or ZeRO-3 has sharded": (
            trainer.is_fsdp_enabled or (deepspeed and deepspeed.zero_stage == 3)
        ),
    }
    for problem, found in refusals.items():
        if found:
            raise ValueError(f"tokenwire's rollouts {problem}")
    return model


def _is_peft(model: Any) -> bool:
    return hasattr(model, "get_base_model")


def _options(trainer: Any) -> dict[str, Any]:
    """The keywords that sample as the trainer's own `generate` would."""
    given = {name: value for name, value in trainer.generation_kwargs.items() if value is not None}
    if unknown := given.keys() - {*_SAMPLING, *_TRANSLATED, *_WITHOUT_EFFECT}:
        raise ValueError(
            f"tokenwire's rollouts cannot apply the generation_kwargs {', '.join(sorted(unknown))}"
        )
    end_ids = given.get("eos_token_id", [])
    return {
        **{name: given.get(name, neutral) for name, neutral in _SAMPLING.items()},
        **({} if given.get("do_sample") else {"temperature": 0}),
        "ignore_eos": True,  # only the trainer's end tokens count
        "stop_token_ids": [end_ids] if isinstance(end_ids, int) else end_ids,
        "logit_bias": dict.fromkeys(given.get("suppress_tokens", ()), -100),
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "num_beams": 1,
        "truncation": "refuse",
        "top_logprobs": 0,
        "processed_logprobs": True,
    }


def _warn_of_another_base(client: Client, model: Any, trainer: Any) -> None:
    """A LoRA fits any model of its shape, and rollouts from another one would fail in silence."""
    info, trained = client.info(), model.config.name_or_path
    served, is_quantized = info.base_model or info.model, getattr(model, "is_quantized", False)
    is_float32 = str(model.dtype) == "torch.float32" and trainer.accelerator.mixed_precision == "no"
    differences = {
        f"base is {trained!r}, and the server's is {served!r}": Path(served).name != Path(trained).name,
        "base is quantized, and the server's is not": is_quantized and not info.quantization,
        f"base is not quantized, and the server's is {info.quantization}": (
            info.quantization and not is_quantized
        ),
        f"dtype is float32, and the server's is {info.dtype}": is_float32 and info.dtype != "float32",
    }
    for difference, found in differences.items():
        if found:
            warnings.warn(f"the trainer's {difference}, so their logprobs will differ", stacklevel=3)


@contextmanager
def _loaded(client: Client, model: Any, folder: str | os.PathLike[str] | None) -> Iterator[str]:
    """Serves the model's adapter under a new name, so that trainers and their ranks can share a server."""
    name, (active,) = f"trl-{uuid.uuid4().hex}", model.active_adapters
    try:
        with tempfile.TemporaryDirectory(prefix="tokenwire-", dir=folder) as saved:
            # By default, peft asks the Hub whether the vocabulary has changed.
            model.save_pretrained(saved, selected_adapters=[active], save_embedding_layers=False)
            client.load_adapter(name, Path(saved, "" if active == "default" else active).absolute())
        yield name
    except BaseException:
        with suppress(TokenwireError):  # the load may have failed, and the first error says more
            client.unload_adapter(name, timeout=_UNLOAD_SECONDS)
        raise
    client.unload_adapter(name)
