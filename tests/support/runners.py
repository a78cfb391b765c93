"""Feeds sequences to a runner in random chunks, batches and blocks."""

import random

import numpy as np
import torch

from tokenwire_server.engine.batch import Batch, Span, blocks_for


def random_sequences(lengths, vocabulary=260):
    draw = random.Random(0)
    return [draw.choices(range(vocabulary), k=length) for length in lengths]


def stock_logits(model, sequences):
    with torch.inference_mode():
        return [model(input_ids=torch.tensor([tokens])).logits[0].float().numpy() for tokens in sequences]


def paged_logits(runner, sequences, seed, adapters=None):
    """For each sequence, the logits by position. Some spans ask for none, as a prefill's chunks do."""
    draw = random.Random(seed)
    blocks = list(range(sum(blocks_for(len(tokens)) for tokens in sequences)))
    draw.shuffle(blocks)
    tables = [[blocks.pop() for _ in range(blocks_for(len(tokens)))] for tokens in sequences]
    done = [0] * len(sequences)
    results = [{} for _ in sequences]
    while unfinished := [index for index, tokens in enumerate(sequences) if done[index] < len(tokens)]:
        spans, wanted = [], []
        for index in draw.sample(unfinished, draw.randint(1, len(unfinished))):
            start = done[index]
            end = done[index] = min(start + draw.choice([1, 1, 2, 3, 5, 17, 40]), len(sequences[index]))
            count = draw.choice([0, 1, end - start, end - start])
            spans.append(
                Span(sequences[index][start:end], start, tables[index], count, adapters and adapters[index])
            )
            wanted += [(index, position) for position in range(end - count, end)]
        for (index, position), row in zip(wanted, runner.run(Batch.of(spans)).fetch(), strict=True):
            results[index][position] = row.copy()
    return results


def worst_error(paged, stock):
    """As a share of the logits' spread."""
    errors = [
        np.abs(row - expected[position]).max() / expected[position].std()
        for rows, expected in zip(paged, stock, strict=True)
        for position, row in rows.items()
    ]
    return np.max(errors)
