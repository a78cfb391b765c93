"""The KL divergence from float32: of int8 beside llama.cpp's Q8_0, and of int4 beside its Q4_K_M.

Both read the same token ids, and are scored at every position. At 4 bits, both are calibrated on other text.
"""

import argparse
import hashlib
import importlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness.results import markdown
from benchmarks.harness.systems import llama_cpp_hidden_states
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import Batch, Span, blocks_for
from tokenwire_server.hf.backends.onednn_linears import use_onednn
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.runners.cpu.runner import NativeRunner
from tokenwire_server.runners.torch import onednn
from tokenwire_server.startup.runners import build_native

# Written for this benchmark, so that no model has learnt it by heart.
TEXT = Path(__file__).parents[1] / "text.txt"
_PEER_FORMATS = {"int8": "Q8_0", "int4": "Q4_K_M"}
_CHUNK_TOKENS = 512
_CHUNKS = {"our text": 3, "Python's manual": 11, "code": 6}


def chunks_of(model: str) -> list[list[int]]:
    """Evenly spaced chunks of three texts. Two come with Python, so they differ a little by its version."""
    tokenizer, chunks = AutoTokenizer.from_pretrained(model), []
    texts = (TEXT.read_text(encoding="utf-8"), "\n".join(topics.values()), inspect.getsource(argparse))
    for text, count in zip(texts, _CHUNKS.values(), strict=True):
        token_ids = tokenizer.encode(text, verbose=False)
        starts = (index * (len(token_ids) // count) for index in range(count))
        chunks += [token_ids[start : start + _CHUNK_TOKENS] for start in starts]
    return chunks


class Reference:
    """transformers in float32. Its last hidden states take minutes, so they are kept in `folder`."""

    def __init__(self, model: str, chunks: list[list[int]], folder: Path) -> None:
        path = folder / f"float32-{hashlib.sha256(repr(chunks).encode()).hexdigest()[:16]}.pt"
        if not path.exists():
            loaded: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
            use_onednn(loaded)
            with torch.inference_mode():
                rows = [loaded.model(torch.tensor([ids]), use_cache=False)[0][0] for ids in chunks]
            torch.save((rows, loaded.lm_head.weight.data), partial := path.with_suffix(".partial"))
            partial.replace(path)
        self._hidden, self._head = torch.load(path)

    def row(self, name: str, size: int, logits: Iterable[Tensor]) -> list[str]:
        """A row of the table, from each chunk's logits."""
        divergences, agreements = [], []
        for hidden, actual in zip(self._hidden, logits, strict=True):
            expected = onednn.product(hidden, self._head).log_softmax(1)
            divergences.append((expected.exp() * (expected - actual.log_softmax(1))).sum(1))
            agreements.append(expected.argmax(1) == actual.argmax(1))
        by_chunk = torch.stack(divergences)
        means = (f"{part.mean():.4f}" for part in (by_chunk, *by_chunk.split([*_CHUNKS.values()])))
        return [name, f"{size / 1e6:.0f}", *means, f"{torch.cat(agreements).float().mean():.1%}"]


def ours(model: str, quantize: str, chunks: list[list[int]]) -> tuple[int, Iterator[Tensor]]:
    """The bytes of the weights, and each chunk's logits. In process, as no API gives all of those."""
    config = Config(model, quantize=quantize, runner="native", max_context=_CHUNK_TOKENS, max_running=1)
    runner = build_native(Checkpoint(config), config).runner
    assert isinstance(runner, NativeRunner)
    spans = (Span(ids, 0, range(blocks_for(len(ids))), len(ids)) for ids in chunks)
    return runner.weight_bytes, (torch.tensor(runner.run(Batch.of([span])).fetch()) for span in spans)


def llama_cpp(peers: Path, path: Path, chunks: list[list[int]]) -> tuple[int, Iterator[Tensor]]:
    """The same for a GGUF file. Its head is applied here, to unrounded inputs, which favours it."""
    sys.path.append(str(peers / "source/gguf-py"))
    gguf = importlib.import_module("gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    saved = tensors.get("output.weight") or tensors["token_embd.weight"]
    head = torch.tensor(gguf.dequantize(saved.data, saved.tensor_type))
    states = llama_cpp_hidden_states(peers, path, chunks)
    size = sum(tensor.n_bytes for tensor in tensors.values())
    return size, (onednn.product(torch.tensor(hidden), head) for hidden in states)


def table(model: str, quantize: str, peers: Path) -> str:
    chunks, folder, peer = chunks_of(model), peers / Path(model).name, _PEER_FORMATS[quantize]
    reference = Reference(model, chunks, folder)
    title = f"{Path(model).name}, {sum(map(len, chunks)):,} tokens"
    return markdown(
        [
            [title, "weights, MB", "KL divergence", *_CHUNKS, "same top token"],
            reference.row(f"tokenwire {quantize}", *ours(model, quantize, chunks)),
            reference.row(f"llama.cpp {peer}", *llama_cpp(peers, folder / f"{peer.lower()}.gguf", chunks)),
        ]
    )
