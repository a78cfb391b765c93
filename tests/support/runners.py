"""Feeds sequences to a runner in random chunks, batches and blocks."""

import random

import numpy as np
import torch

from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import Batch, Span, blocks_for
from tokenwire_server.hf.bridge import Bridge
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.quantized import packed_tensor
from tokenwire_server.hf.quantized.methods import quantizable_layers
from tokenwire_server.models.lora.low_rank import LowRank
from tokenwire_server.models.weights.calibration import NO_CALIBRATION
from tokenwire_server.models.weights.quantize import quantize
from tokenwire_server.runners.cpu import build
from tokenwire_server.runners.cpu.runner import NativeRunner
from tokenwire_server.runners.torch.decoder import Decoder
from tokenwire_server.runners.torch.runner import TorchRunner


def loaded_by_transformers(folder, **settings):
    """The model as the fallbacks get it."""
    return Checkpoint(Config(str(folder), **{"backend": "generate", "device": "cpu"} | settings)).take_model()


def calibration_of(folder, **settings):
    return Checkpoint(Config(str(folder), device="cpu", quantize="int4", **settings)).metadata.calibration


def quantized(model, kind, calibration=NO_CALIBRATION):
    """In place, to int4 or int8."""
    packed_tensor.quantize_layers(model, quantizable_layers(model), kind, quantize, calibration)
    return model


def plain_data(model):
    """A transformers model's spec and weights, which share its tensors."""
    bridge = Bridge(model)
    return bridge.spec, bridge.weights


def torch_runner(model, use_kernels=False, context=1024):
    """On our decoder. With kernels it has passed their self-test."""
    spec, weights = plain_data(model)
    runner = TorchRunner(Decoder(spec, weights.dequantized("mxfp4"), use_kernels))
    if use_kernels:
        runner.use_kernels(context, None)
    runner.allocate(blocks_for(context), 16)
    return runner


def native_runner(model, context=1024, threads=2):
    """On the best instruction set, with a cache of NaN, which shows a kernel that looks where it must not."""
    runner = NativeRunner(*plain_data(model), context, threads, build.best_flags())
    runner.allocate(blocks_for(context), 16)
    for memory in (runner._cache, runner._windows, runner._states):
        memory.fill_(0xFF)
    return runner


def random_updates(layers, rank):
    def noise(*shape):
        return 0.05 * torch.randn(*shape)

    def update(n, layer):
        outputs, inputs = layer.shape
        if layer.experts:
            return LowRank(noise(layer.experts, rank, inputs), noise(layer.experts, outputs, rank))
        return LowRank(
            noise(rank, inputs),
            noise(outputs, rank),
            1 + noise(outputs) if n % 2 else None,
            noise(outputs) if n % 3 else None,
        )

    return {path: update(n, layer) for n, (path, layer) in enumerate(layers.items()) if n % 5 != rank % 5}


def random_sequences(lengths, vocabulary=260):
    draw = random.Random(0)
    return [draw.choices(range(vocabulary), k=length) for length in lengths]


def reference_logits(model, sequences):
    with torch.inference_mode():
        return [model(input_ids=torch.tensor([tokens])).logits[0].float().numpy() for tokens in sequences]


def paged_logits(runner, sequences, seed, adapters=None):
    """For each sequence, the logits by position. Some spans ask for none, as a prefill's chunks do."""
    draw = random.Random(seed)
    blocks = list(range(sum(blocks_for(len(tokens)) for tokens in sequences)))
    draw.shuffle(blocks)
    tables = [[blocks.pop() for _ in range(blocks_for(len(tokens)))] for tokens in sequences]
    done = [0] * len(sequences)
    slots = [[2 * index, 2 * index + 1] for index in range(len(sequences))]
    results = [{} for _ in sequences]
    while unfinished := [index for index, tokens in enumerate(sequences) if done[index] < len(tokens)]:
        spans, wanted = [], []
        for index in draw.sample(unfinished, draw.randint(1, len(unfinished))):
            start = done[index]
            end = done[index] = min(start + draw.choice([1, 1, 2, 3, 5, 17, 40]), len(sequences[index]))
            count = draw.choice([0, 1, end - start, end - start])
            slots[index] = slots[index][::-1]
            tokens, adapter = sequences[index][start:end], adapters and adapters[index]
            table = tables[index]
            spans.append(
                Span(tokens, start, table, count, adapter, 0, slots[index], window_blocks=table[::-1])
            )
            wanted += [(index, position) for position in range(end - count, end)]
        for (index, position), row in zip(wanted, runner.run(Batch.of(spans)).fetch(), strict=True):
            results[index][position] = row.copy()
    return results


def worst_error(paged, stock):
    """As a fraction of the logits' spread."""
    errors = [
        np.abs(row - expected[position]).max() / expected[position].std()
        for rows, expected in zip(paged, stock, strict=True)
        for position, row in rows.items()
    ]
    return np.max(errors)
