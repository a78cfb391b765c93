"""Perplexity of a fixed text through gRPC, beside transformers, bitsandbytes and llama.cpp."""

import argparse
import math
import re
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokenwire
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


def report(options: argparse.Namespace) -> Iterator[Results | str]:
    token_ids = AutoTokenizer.from_pretrained(options.model).encode(TEXT.read_text(encoding="utf-8"))
    plain, rows = _reference(options.model, "auto", token_ids), []
    for kind in ("auto", "int8", "int4", "nf4"):
        with (
            tokenwire_server(options.model, "--runner", "native", "--quantize", kind) as server,
            tokenwire.Client(server.address) as client,
        ):
            ours = _served(client, [token_ids])
            if kind == "nf4":
                rows.append(("nf4 against bitsandbytes", ours, _reference(options.model, kind, token_ids)))
            else:
                rows.append((f"{kind.replace('auto', '16-bit')} against float32", ours, plain))
            if kind == "int4":
                size = (len(token_ids) - 1) // 2  # llama.cpp drops the last newline
                ours = _served(client, [token_ids[:size], token_ids[size : 2 * size]], size // 2 + 1)
                gguf = options.peers / Path(options.model).name / "q4_0.gguf"
                theirs = _llama_cpp(options.peers, gguf, size)
                rows.append(("int4 against llama.cpp Q4_0, on half of the tokens", ours, theirs))
    header = [f"perplexity over {len(token_ids)} tokens", "tokenwire", "reference", "difference"]
    yield markdown([header, *([title, f"{a:.3f}", f"{b:.3f}", f"{a / b - 1:+.2%}"] for title, a, b in rows)])
