"""Builds the torch runner for an encoder-decoder model, compares it with transformers and sizes its cache."""

import gc
from dataclasses import replace
from typing import Any

import torch

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.api.limits import MAX_BEAMS
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.batch import Batch, Span, blocks_for
from tokenwire_server.hf import placed
from tokenwire_server.hf.bridge import WeightBridge, check_own_class
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.hf.reference import decoder_rows
from tokenwire_server.models import gpu, placement
from tokenwire_server.models.encoder_decoder import describe
from tokenwire_server.models.tolerances import tolerances
from tokenwire_server.runners.torch.adapters import AdapterRoom
from tokenwire_server.runners.torch.encoder_decoder import EncoderDecoder
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.capacity import Capacity, plan_capacity, step_limits
from tokenwire_server.startup.comparison import Comparison, Expected, by_position, compared_text
from tokenwire_server.startup.runners import VerifiedRunner, prepared

# The second compared sequence: its tokens, and how many of them are the encoder's.
_SHORT_TOKENS, _SHORT_ENCODER_TOKENS = 22, 4


def check_encoder_decoder(checkpoint: Checkpoint) -> None:
    describe(checkpoint.model_config)
    if len(checkpoint.devices) > 1:
        raise UnsupportedError("the model is spread over several devices")


def build_encoder_decoder(checkpoint: Checkpoint, config: Config) -> VerifiedRunner:
    model, spec = checkpoint.take_model(), describe(checkpoint.model_config)
    check_own_class(model)
    placed.settle(
        model, dtype := placement.computing_dtype(config.dtype, checkpoint.dtype, checkpoint.devices)
    )
    tokens, _ = compared_text(checkpoint.metadata.tokenizer, checkpoint.metadata.context_tokens)
    long = _expected(model, checkpoint, tokens, len(tokens) // 2)
    short = _expected(model, checkpoint, tokens[:_SHORT_TOKENS], _SHORT_ENCODER_TOKENS)
    bridge = WeightBridge(model, (spec.head, ""))
    del model
    gc.collect()
    bridge.release()
    runner = TorchRunner(EncoderDecoder(spec, bridge.weights))
    adapter = prepared(runner, checkpoint.updates)
    Comparison((long, adapter), (short, adapter)).check(runner)
    gpus = [*filter(gpu.is_gpu, checkpoint.devices)]
    capacity = _allocate(runner, config, checkpoint.metadata.context_tokens, gpus[0] if gpus else None)
    return VerifiedRunner(runner, "torch runner", dtype, capacity, adapter, gpus=gpus)


def _expected(model: Any, checkpoint: Checkpoint, tokens: list[int], encoder_length: int) -> Expected:
    rows = decoder_rows(model, tokens, encoder_length, checkpoint.updates)
    # bitsandbytes' 8-bit layers round their inputs too.
    tolerance = tolerances("int8" if checkpoint.metadata.quantization == "int8" else model.dtype).logits
    logits = by_position(range(encoder_length, len(tokens)), rows.float().cpu().numpy())
    return Expected(tokens, logits, tolerance, 0, encoder_length=encoder_length)


def _allocate(runner: TorchRunner, config: Config, context: int, card: torch.device | None) -> Capacity:
    """The encoder and the decoder have a context each, so each token of the context is planned as two."""
    room = None
    if card:
        torch.cuda.empty_cache()
        _run_largest_step(runner, *step_limits(config, on_gpu=True), context)
        room = gpu.free_bytes(card)  # torch keeps what the step took, so that counts as used
    spec = replace(runner.cache_spec, full_bytes=2 * runner.cache_spec.full_bytes)
    capacity = plan_capacity(config, spec, context, room, beams=MAX_BEAMS)
    runner.allocate(2 * capacity.block_count)
    if room is not None:
        runner.adapter_room = AdapterRoom((room - capacity.kv_bytes(spec)) / 2)
    return replace(capacity, block_count=2 * capacity.block_count)


def _run_largest_step(runner: TorchRunner, running: int, step_tokens: int, context: int) -> None:
    """Rows with logits for all beams or the whole budget, and one longest input, which may exceed that."""
    blocks = [0] * blocks_for(context + 1)  # the values do not matter
    decodes = [Span([0], context, blocks, 1, encoder_length=context)] * max(step_tokens, running * MAX_BEAMS)
    runner.run(Batch.of([*decodes, Span([0] * (context + 1), 0, blocks, 1, encoder_length=context)])).fetch(
        0, 1
    )
