"""llama.cpp at its best: the LoRA merged into Q8_0, the system prompt in every slot, and n-gram drafts."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.harness.systems import llama_cpp, post
from benchmarks.real_work.callers import CONTEXT_TOKENS, Ask, ask_llama_cpp, llama_cpp_events
from benchmarks.real_work.tasks.task import Example, Task

_NGRAM_MOD = "--spec-ngram-mod-n-match 3 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 3"
_DRAFTS = {"no drafts": "", "ngram-mod": f"--spec-type ngram-mod {_NGRAM_MOD}"}
_CACHES = {"split cache": "--no-kv-unified", "unified cache": "--kv-unified"}


def modes(slots: int) -> dict[str, str]:
    """The flags of each mode, by its name. With one slot, the two kinds of cache are the same."""
    if slots == 1:
        return _DRAFTS
    return {f"{d}, {c}": f"{_DRAFTS[d]} {_CACHES[c]}" for d, c in product(_DRAFTS, _CACHES)}


@contextmanager
def serve_peer(peers: Path, gguf: Path, task: Task, slots: int, flags: str) -> Iterator[Ask]:
    with tempfile.TemporaryDirectory() as folder:
        all_flags = ["--offline", *flags.split(), "--slot-save-path", folder]
        with llama_cpp(peers, gguf, slots, CONTEXT_TOKENS, *all_flags) as server:
            _fill_slots(server.address, task, slots)
            yield partial(ask_llama_cpp, server.address, task)


def _fill_slots(url: str, task: Task, slots: int) -> None:
    """Each slot has a prompt cache of its own, which a short warm-up would leave cold."""
    llama_cpp_events(url, task, Example("", ""), id_slot=0, max_tokens=1)
    for slot in range(slots):
        post(f"{url}/slots/{slot}?action={'restore' if slot else 'save'}", {"filename": "prompt"}).close()
