"""Perplexity of a fixed text through gRPC, beside transformers and bitsandbytes in float32."""

import argparse
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokenwire
from benchmarks.contest import QUANTIZE
from benchmarks.results import Results, markdown
from benchmarks.systems import tokenwire_server
from tokenwire_server.models import quantization

# Written for this benchmark, so that no model has learnt it by heart.
TEXT = Path(__file__).with_name("text.txt")


def _reference(model_name: str, quantize: str, token_ids: list[int]) -> float:
    options = quantization.load_options(quantize, None)
    model: Any = AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.float32, device_map="cpu", **options
    )
    quantization.compute_in_model_dtype(model)
    tokens = torch.tensor([token_ids])
    with torch.inference_mode():
        return math.exp(model(input_ids=tokens, labels=tokens).loss)


def _served(model_name: str, quantize: str, token_ids: list[int]) -> float:
    with (
        tokenwire_server(model_name, "--runner", "native", "--quantize", quantize) as ours,
        tokenwire.Client(ours.address) as client,
    ):
        reply = client.generate(token_ids=token_ids, max_new_tokens=1, prompt_logprobs=True)
    return math.exp(-statistics.fmean(e.logprob for e in reply.prompt_logprobs if e.logprob is not None))


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    token_ids = AutoTokenizer.from_pretrained(options.model).encode(TEXT.read_text(encoding="utf-8"))
    rows = [[f"perplexity over {len(token_ids)} tokens", "tokenwire", "reference", "difference"]]
    for bits in options.bits:
        ours = _served(options.model, QUANTIZE[bits], token_ids)
        theirs = _reference(options.model, "nf4" if bits == 4 else "auto", token_ids)
        title = f"{bits}-bit against {'bitsandbytes nf4' if bits == 4 else 'float32'}"
        rows.append([title, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs - 1:+.2%}"])
    yield markdown(rows)
