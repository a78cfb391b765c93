"""Perplexity of a fixed text through gRPC, beside transformers, bitsandbytes and llama.cpp."""

import argparse
import math
import re
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokenwire
from benchmarks.harness.results import Results, markdown
from benchmarks.harness.systems import tokenwire_server
from benchmarks.parts import divergence
from benchmarks.parts.divergence import TEXT
from tokenwire_server.hf.quantized import bnb_layers, methods


def _reference(model_name: str, quantize: str, token_ids: list[int]) -> tuple[float, float]:
    """The perplexity, and the most that an input of a linear layer exceeds the median of its row."""
    options = methods.load_options(quantize, None, on_cpu=True)
    model: Any = AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.float32, device_map="cpu", **options
    )
    bnb_layers.compute_in_model_dtype(model)
    outliers: list[float] = []

    def note_outlier(_: Any, inputs: tuple[torch.Tensor]) -> None:
        sizes = inputs[0].abs()
        outliers.append(float((sizes.amax(dim=-1) / sizes.median(dim=-1).values).max()))

    for layer in filter(bnb_layers.linear_shape, model.modules()):
        layer.register_forward_pre_hook(note_outlier)
    tokens = torch.tensor([token_ids])
    with torch.inference_mode():
        return math.exp(model(input_ids=tokens, labels=tokens).loss), max(outliers)


def _llama_cpp(peers: Path, gguf: Path, chunk_tokens: int) -> float:
    """It scores the second half of each whole chunk of the text."""
    command = list(
        map(str, [peers / "llama/bin/llama-perplexity", "-m", gguf, "-f", TEXT, "-c", chunk_tokens])
    )
    log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log.stdout)[0])


def _served(client: tokenwire.Client, texts: list[list[int]], first_scored: int = 1) -> float:
    replies = (client.generate(token_ids=ids, max_new_tokens=1, prompt_logprobs=True) for ids in texts)
    entries = (entry for reply in replies for entry in reply.prompt_logprobs[first_scored:])
    return math.exp(-statistics.fmean(entry.logprob or 0 for entry in entries))


def _table(model: str, kinds: Sequence[str], peers: Path) -> str:
    token_ids = AutoTokenizer.from_pretrained(model).encode(TEXT.read_text(encoding="utf-8"))
    (plain, outlier), rows = _reference(model, "auto", token_ids), []
    for kind in kinds:
        name = kind.replace("auto", "16-bit")
        with (
            tokenwire_server(model, "--runner", "native", "--quantize", kind) as server,
            tokenwire.Client(server.address) as client,
        ):
            ours = _served(client, [token_ids])
            if kind == "nf4":
                rows.append(("nf4 against bitsandbytes", ours, _reference(model, kind, token_ids)[0]))
            else:
                rows.append((f"{name} against float32", ours, plain))
            # The 16-bit row shows that both sides score the same tokens.
            if gguf := {"auto": "f16", "int4": "q4_0"}.get(kind):
                size = (len(token_ids) - 1) // 2  # llama.cpp drops the last newline
                ours = _served(client, [token_ids[:size], token_ids[size : 2 * size]], size // 2 + 1)
                theirs = _llama_cpp(peers, peers / Path(model).name / f"{gguf}.gguf", size)
                rows.append((f"{name} against llama.cpp {gguf.upper()}, on half of the tokens", ours, theirs))
    header = [f"{Path(model).name}, {len(token_ids)} tokens", "tokenwire", "reference", "difference"]
    body = [[title, f"{a:.3f}", f"{b:.3f}", f"{a / b - 1:+.2%}"] for title, a, b in rows]
    return f"{markdown([header, *body])}\n\nIts largest input is {outlier:,.0f} times its row's median."


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    yield _table(options.model, ("auto", "int8", "int4", "nf4"), options.peers)
    yield _table(options.larger_model, ("int8", "int4"), options.peers)
    yield divergence.table(options.model, "int8", options.peers)
    yield divergence.table(options.larger_model, "int4", options.peers)
