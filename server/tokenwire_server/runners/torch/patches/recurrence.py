"""Runs a hybrid's convolutions and recurrences on their kernels, which CUDA graphs can hold."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.runners.torch.kernels import recurrence
from tokenwire_server.runners.torch.kernels.step import KernelStep
from tokenwire_server.runners.torch.kernels.tolerance import check_close, random_tensors
from tokenwire_server.runners.torch.mixers import BatchedMixer, PlainRecurrences, Recurrences
from tokenwire_server.runners.torch.patches.patch import override
from tokenwire_server.runners.torch.states import StateStep

# Each is a span's start and length. They cross a tile of rows, and some are shorter than a convolution.
_TESTED_SPANS = ((0, 1), (9, 1), (0, 2), (9, 18))


class KernelRecurrences:
    """Recurrences on the Triton kernels."""

    def __init__(self, step: KernelStep) -> None:
        self._step = step

    def convolve(self, weights: Tensor, bias: Tensor, slots: Tensor, x: Tensor) -> Tensor:
        return recurrence.convolve(self._step.state_spans(slots.device), weights, bias, slots, x)

    def scan(self, delta_rule: bool, slots: Tensor, *inputs: Tensor) -> Tensor:
        return recurrence.scan(self._step.state_spans(slots.device), delta_rule, slots, *inputs)


def install(mixers: Sequence[BatchedMixer], undo: ExitStack) -> None:
    for mixer in {(m.history_shape, m.state_shape, m.delta_rule, m.device): m for m in mixers}.values():
        self_test(mixer.history_shape, mixer.state_shape, mixer.delta_rule, mixer.device)
    for mixer in mixers:
        override(undo, mixer, "recurrences", lambda one_pass: KernelRecurrences(one_pass.step))


def self_test(
    history_shape: tuple[int, ...], state_shape: tuple[int, ...], delta_rule: bool, device: torch.device
) -> None:
    random = random_tensors(device)
    spans = [
        Span([0] * length, start, [0, 0], 0, state_slots=(2 * index, 2 * index + 1))
        for index, (start, length) in enumerate(_TESTED_SPANS)
    ]
    batch = Batch.of(spans)
    rows, (kept, channels) = len(batch.token_ids), history_shape

    def compare(name: str, shape: tuple[int, ...], run: Callable[[Recurrences, Tensor], Tensor]) -> None:
        slots = random(2 * len(spans), *shape)
        plain_slots = slots.clone()
        expected = run(PlainRecurrences(StateStep(batch)), plain_slots)
        check_close(name, run(KernelRecurrences(KernelStep(batch, {})), slots), expected)
        check_close(name, slots.flatten(1), plain_slots.flatten(1))

    weights, bias, x = random(kept + 1, channels), random(channels), random(rows, channels)
    compare("convolution", history_shape, lambda way, slots: way.convolve(weights, bias, slots, x))
    if state_shape:
        heads, key, value = state_shape
        queries, keys = normalize(random(2, rows, heads, key), dim=-1)
        log_decays, rates = -random(rows, heads, 1).abs() / 4, random(rows, heads, 1).sigmoid()
        inputs: Any = (random(rows, heads, value), queries, keys, log_decays, rates)
        compare("recurrence", state_shape, lambda way, slots: way.scan(delta_rule, slots, *inputs))
