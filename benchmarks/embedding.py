"""Texts a second: callers that each send one text at a time, beside sentence-transformers' own batches."""

import argparse
import asyncio
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer

import tokenwire
from benchmarks.harness.results import Results
from benchmarks.harness.systems import tokenwire_server

_OURS, _THEIRS = "tokenwire", "sentence-transformers"
# Of words: a query or a sentence, and a passage.
_LENGTHS = {"sentences": (5, 30), "passages": (50, 150)}


def _texts(count: int, lengths: tuple[int, int], draw: random.Random) -> list[str]:
    words = Path(__file__).with_name("text.txt").read_text().split()
    starts = (draw.randrange(len(words) - lengths[1]) for _ in range(count))
    return [" ".join(words[start : start + draw.randint(*lengths)]) for start in starts]


async def _served(address: str, texts: list[str], callers: int) -> list[tuple[float, ...]]:
    vectors, left = {}, enumerate(texts)
    async with tokenwire.AsyncClient(address) as client:

        async def call_in_turn() -> None:
            for index, text in left:
                [vectors[index]] = (await client.embed([text], truncation="keep_start")).vectors

        await asyncio.gather(*(call_in_turn() for _ in range(callers)))
    return [vectors[index] for index in range(len(texts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--callers", type=int, default=32, help="and sentence-transformers' batch size")
    parser.add_argument("--texts", type=int, default=512, help="in a round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    reference, results, draw = SentenceTransformer(options.model), Results("texts/s"), random.Random(0)
    with tokenwire_server(options.model) as server:
        systems: dict[str, Callable[[list[str]], Any]] = {
            _OURS: lambda texts: asyncio.run(_served(server.address, texts, options.callers)),
            # It gets all texts at once, and sorts them by length.
            _THEIRS: lambda texts: reference.encode(texts, batch_size=options.callers),
        }
        for column, lengths in _LENGTHS.items():
            warm_up = _texts(options.callers, lengths, draw)
            np.testing.assert_allclose(systems[_OURS](warm_up), systems[_THEIRS](warm_up), atol=0.01)
            for _ in range(options.rounds):
                texts = _texts(options.texts, lengths, draw)
                for name, embed in systems.items():
                    started = time.perf_counter()
                    embed(texts)
                    results.add(name, column, len(texts) / (time.perf_counter() - started))
    print(results.table())
    for column in _LENGTHS:
        print(f"{column}: {results.paired_ratio((_OURS, column), (_THEIRS, column)):.0%} of {_THEIRS}")


if __name__ == "__main__":
    main()
