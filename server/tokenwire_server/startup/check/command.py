"""--check: compares this configuration's answers with those of plain transformers and peft.

The server's path answers first and is then freed, so that memory holds one model at a time. The
reference then scores those very tokens, so that one early near-tie does not make all later ones differ,
and writes whole replies with its own `generate`.
"""

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from tokenwire_server.api.conversation import Chat, Message
from tokenwire_server.api.errors import RequestError, StartupError, explained
from tokenwire_server.api.reply import ModelInfo
from tokenwire_server.api.request import Envelope, Input, Options, RawRequest
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.blocking_job import BlockingJob
from tokenwire_server.hf import placed
from tokenwire_server.hf.checkpoint import load_with_peft
from tokenwire_server.hf.reference import NativeRounding
from tokenwire_server.hf.saved import open_model
from tokenwire_server.models import gpu, placement
from tokenwire_server.models.files.checkpoint_sources import CheckpointSources, find_sources
from tokenwire_server.models.files.source import Source
from tokenwire_server.models.tolerances import tolerances
from tokenwire_server.models.weights import fp8, int4
from tokenwire_server.prompts.encoder import PromptEncoder
from tokenwire_server.serving.adapter_registry import Deployment
from tokenwire_server.startup.check.pooling import PooledAnswers, ask_pooled, compare_pooled
from tokenwire_server.startup.check.prompts import compare_prompts
from tokenwire_server.startup.check.replies import WholeReply, ask_whole, comparable_tables, compare_replies
from tokenwire_server.startup.deployment import deploy

_SAMPLES: list[Input] = [
    "The three primary colours are",
    "def fibonacci(n):\n    ",
    Chat([Message("user", "Why does bread rise?")]),
    Chat([Message("system", "Be brief."), Message("user", "Où est ma commande ? 📦")]),
]
_NEW_TOKENS = 16
_WORST_FACTOR = 6  # one token may be off by this many times the mean distance that is allowed
# Any trained adapter moves some logprob by more, and rounding cannot, as both sides are computed alike.
_LEAST_ADAPTER_EFFECT = 0.001
# The fraction of that move which the server makes: 1 with the adapter, 0 without, 0.5 if it is all rounding.
_LEAST_FOLLOWED = 0.25


@dataclass(frozen=True)
class _Answer:
    """The server's greedy reply to one prompt."""

    prompt_ids: Sequence[int]
    token_ids: list[int]
    logprobs: list[float]
    best_ids: list[int]  # the likeliest token at each position, whatever was picked
    whole: WholeReply


def run_check(config: Config) -> bool:
    """Print a report, and return whether everything agreed."""
    subjects = {"": config.model, **dict(config.adapter)}
    # Fixed values would replace the plain greedy decoding that is compared, so they count as defaults.
    defaults = Options(comparable_tables(config), truncation=config.defaults.truncation)
    deployment = deploy(replace(config, defaults=defaults, fixed=Options()))
    info = deployment.info
    try:
        answers = {name: _ask_all(deployment, name, config.check_prompts) for name in subjects}
        encoders = {name: deployment.adapter_registry.preparer(name).prompts for name in subjects}
    except RequestError as error:
        raise StartupError(f"--check: a sample request failed: {error}") from None
    finally:
        deployment.backend.close()
    del deployment

    print(f"{info.execution.reason}, in {info.precision}")
    sources = find_sources(config)
    passed = True
    for name, source in subjects.items():
        print(f"\nadapter {name} ({source})" if name else f"\n{source}")
        parts = replace(sources, adapter=Source.find(source)) if name else sources
        passed &= _compare(parts, replace(config, task=info.task), answers[name], encoders[name], info)
    print("\nPASSED" if passed else "\nFAILED")
    return passed


def _ask_all(deployment: Deployment, adapter: str, prompts: Sequence[str]) -> list[_Answer] | PooledAnswers:
    if deployment.info.pooling:
        return ask_pooled(deployment, adapter, prompts)
    return [_ask(deployment, adapter, prompt) for prompt in prompts or _SAMPLES]


def _ask(deployment: Deployment, adapter: str, prompt: Input) -> _Answer:
    options = Options(
        {"temperature": 0, "max_new_tokens": _NEW_TOKENS, "ignore_eos": True, "num_beams": 1},
        {"top_logprobs": 1},
    )
    prepare = partial(
        deployment.adapter_registry.preparer(adapter).prepare, RawRequest(Envelope("check"), prompt, options)
    )
    submitted = BlockingJob(deployment.backend, prepare)
    reply = submitted.reply()
    logprobs = [entry.logprob or 0.0 for entry in reply.logprobs]
    best_ids = [entry.top[0].token_id for entry in reply.logprobs]
    whole = ask_whole(deployment, adapter, prompt)
    return _Answer(submitted.job.request.prompt_ids, reply.token_ids, logprobs, best_ids, whole)


def _compare(
    sources: CheckpointSources,
    config: Config,
    answers: list[_Answer] | PooledAnswers,
    encoder: PromptEncoder,
    info: ModelInfo,
) -> bool:
    gc.collect()
    torch.cuda.empty_cache()
    with explained(f"transformers and peft cannot load {config.model!r}"):
        model, metadata, adapter = load_with_peft(open_model(sources, config))
    dtype = placement.computing_dtype(config.dtype, model.dtype, placed.devices_of(model))
    # A GPU widens float16 only if it might overflow.
    placed.convert(model, torch.float32 if info.execution.dtype == "float32" else dtype)
    rounding: AbstractContextManager[Any] = nullcontext()
    if info.execution.runner == "native":
        rounding = NativeRounding(
            model, config.quantize.removeprefix("auto"), metadata.calibration, widen=False
        )
    precision = _precision(config, info)
    if isinstance(answers, PooledAnswers):
        with rounding:
            return _report(compare_pooled(model, metadata, answers, precision, info.execution.context_tokens))
    token_ids = torch.tensor([token_id for answer in answers for token_id in answer.token_ids])
    best_ids = torch.tensor([token_id for answer in answers for token_id in answer.best_ids])
    positions = torch.arange(len(token_ids))

    def reference() -> torch.Tensor:
        with rounding:
            return torch.cat([_logprobs(model, answer, metadata.decoder_start_id) for answer in answers])

    expected = reference()
    ours = torch.tensor([logprob for answer in answers for logprob in answer.logprobs])
    distances = (expected[positions, token_ids] - ours).abs()
    gaps = expected[:, : info.vocab_size].amax(dim=1) - expected[positions, best_ids]
    allowed = tolerances(precision).answer
    worst = allowed * _WORST_FACTOR
    agreement = f"{int((gaps == 0).sum())} of {len(gaps)} agree"
    if gaps.any():
        agreement += f"; the reference prefers another by at most {gaps.max():.2g} (allowed {worst:.2g})"
    results: list[tuple[str, str, torch.Tensor | bool]] = [
        ("tokens", agreement, gaps.max() <= worst),
        (
            "mean logprob distance",
            f"{distances.mean():.2g} (allowed {allowed:.2g})",
            distances.mean() <= allowed,
        ),
        ("worst logprob distance", f"{distances.max():.2g} (allowed {worst:.2g})", distances.max() <= worst),
    ]
    if adapter:
        with model.disable_adapter():
            without = reference()[positions, token_ids]
        results.append(
            ("the adapter", *_adapter_effect(expected[positions, token_ids] - without, ours - without))
        )
    with rounding:
        replies = [answer.whole for answer in answers]
        results.append(("whole replies", *compare_replies(model, metadata, config, replies, worst)))
    results.append(("chat prompts", *compare_prompts(encoder, metadata, config)))
    return _report(results)


def _report(results: Sequence[tuple[str, str, torch.Tensor | bool]]) -> bool:
    for title, figure, holds in results:
        print(f"  {'ok  ' if holds else 'FAIL'}  {title}: {figure}")
    return all(holds for _, _, holds in results)


def _precision(config: Config, info: ModelInfo) -> str:
    precision = "int8" if info.quantization == "int8" else info.execution.dtype
    devices = map(torch.device, info.execution.device.split(","))
    if info.quantization == fp8.KIND and precision != "float32" and any(map(gpu.has_fp8, devices)):
        return "int8"  # the card rounds the inputs to 8 bits
    has_8_bits = config.quantize != "auto" or info.quantization == int4.KIND
    if (precision, info.execution.runner) == ("float16", "native") and has_8_bits:
        return "bfloat16"  # the 8-bit head and int4's 8-bit inputs are about that coarse
    return precision


def _adapter_effect(expected: torch.Tensor, ours: torch.Tensor) -> tuple[str, torch.Tensor | bool]:
    """Compare how the adapter moves the logprobs. A light one moves them less than 16-bit tolerances."""
    if not (largest := expected.abs().max()) > _LEAST_ADAPTER_EFFECT:
        return "changes nothing; was it trained?", False
    followed = ours.dot(expected) / expected.dot(expected)
    return (
        f"moves logprobs by up to {largest:.2g}, and the server follows {followed:.0%} of that",
        followed > _LEAST_FOLLOWED,
    )


def _logprobs(model: Any, answer: _Answer, decoder_start_id: int | None) -> torch.Tensor:
    """The reference's logprobs, with one row for each token of the answer."""
    given = answer.token_ids[:-1]
    if decoder_start_id is None:
        inputs = {"input_ids": [*answer.prompt_ids, *given]}
    else:
        inputs = {"input_ids": list(answer.prompt_ids), "decoder_input_ids": [decoder_start_id, *given]}
    tensors = {name: torch.tensor([ids], device=model.device) for name, ids in inputs.items()}
    with torch.inference_mode():
        output = model(**tensors, attention_mask=torch.ones_like(tensors["input_ids"]), use_cache=False)
    logits: torch.Tensor = output.logits[0, -len(answer.token_ids) :]
    return logits.float().log_softmax(dim=-1).cpu()
