"""Ropes that depend on length. transformers reads the device to pick one set for all rows."""

import inspect
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.models.rope import cos_sin, frequency_table, read_rope, recompute_after


def choose_frequencies_by_row(model: Any) -> None:
    """Make a LongRoPE model read its position ids as a Batch's `rope_positions`."""
    if not recompute_after(model.config):
        return
    rotary = model.get_decoder().rotary_emb
    rope = read_rope(model.config, 2 * len(rotary.inv_freq))
    frequencies_on = cache(frequency_table(rope).to)

    def forward(x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        halves = cos_sin(rope, position_ids, frequencies_on(position_ids.device))
        return tuple(torch.cat((half, half), dim=-1).to(x.device, x.dtype) for half in halves)

    rotary.forward = forward


def freeze_frequencies(model: Any) -> None:
    """Skip the length check of a dynamic rope or a LongRoPE, which waits for the device and rules out graphs.

    It cannot change anything here: a model whose context reaches past the switch goes to `generate`.
    """
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
        # One that has a forward of its own chooses by row, or has hooks that move it between cards.
        if any(kind in ("dynamic", "longrope") for kind in kinds) and "forward" not in vars(module):
            module.forward = MethodType(inspect.unwrap(type(module).forward), module)
