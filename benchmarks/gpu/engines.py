"""Each engine as a function from a burst of prompts to the number of tokens that each got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.gpu.models import CONTEXT
from tokenwire_server.api.request import Output, Request, Sampling
from tokenwire_server.config.settings import Config
from tokenwire_server.decoding.job import Job
from tokenwire_server.engine.waiting import Submitted
from tokenwire_server.prompts.vocabulary import Vocabulary
from tokenwire_server.startup.selection import start_backend

OURS, GENERATE, BATCHING, VLLM = "tokenwire", "generate", "transformers' batching", "vLLM"


@dataclass(frozen=True)
class Engine:
    burst: Callable[[list[list[int]], int], list[int]]
    note: str = ""


@contextmanager
def _tokenwire(folder: Path, device: str, streams: int) -> Iterator[Engine]:
    started = start_backend(Config(str(folder), runner="torch", device=device, max_running=streams))
    vocabulary = Vocabulary(started.metadata.tokenizer, started.metadata.vocabulary_rows)

    def burst(prompts: list[list[int]], new_tokens: int) -> list[int]:
        sampling = Sampling(new_tokens, temperature=0, ignore_eos=True)
        requests = [Request("bench", p, sampling, Output(), 0, CONTEXT - len(p)) for p in prompts]
        waiting = [Submitted(started.backend, partial(Job, request, vocabulary)) for request in requests]
        return [len(submitted.reply().token_ids) for submitted in waiting]

    try:
        yield Engine(burst, started.execution.reason)
    finally:
        started.backend.close()


def _stock_model(folder: Path, device: str) -> Any:
    """With transformers' own choice of attention, even where that drops Gemma 2's softcap."""
    model = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
    return model


@contextmanager
def _generate(folder: Path, device: str, streams: int) -> Iterator[Engine]:
    model = _stock_model(folder, device)

    def burst(prompts: list[list[int]], new_tokens: int) -> list[int]:
        batch = torch.tensor(prompts, device=device)
        output = model.generate(batch, attention_mask=torch.ones_like(batch), max_new_tokens=new_tokens)
        return [len(row) for row in output[:, batch.shape[1] :].tolist()]

    yield Engine(burst)


@contextmanager
def _batching(folder: Path, device: str, streams: int) -> Iterator[Engine]:
    model = _stock_model(folder, device)
    model.generation_config.eos_token_id = -1
    # On a CPU it would fill most of the memory.
    small = (
        ContinuousBatchingConfig(num_blocks=4 * streams, max_batch_tokens=256) if device == "cpu" else None
    )
    with model.continuous_batching_context_manager(continuous_batching_config=small) as manager:

        def burst(prompts: list[list[int]], new_tokens: int) -> list[int]:
            for prompt in prompts:
                manager.add_request(prompt, max_new_tokens=new_tokens)
            counts: list[int] = []
            while len(counts) < len(prompts):
                if result := manager.get_result(timeout=1):
                    counts.append(len(result.generated_tokens))
                elif not manager.is_running():
                    raise RuntimeError("its thread has stopped")
            return counts

        yield Engine(burst, f"{model.config._attn_implementation} attention")


@contextmanager
def _vllm(folder: Path, device: str, streams: int) -> Iterator[Engine]:
    from vllm import LLM, SamplingParams

    llm = LLM(str(folder), max_num_seqs=streams)

    def burst(prompts: list[list[int]], new_tokens: int) -> list[int]:
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in results]

    yield Engine(burst)


ENGINES = {OURS: _tokenwire, GENERATE: _generate, BATCHING: _batching, VLLM: _vllm}
