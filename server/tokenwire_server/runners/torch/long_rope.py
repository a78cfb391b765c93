"""LongRoPE for a batch: transformers picks one set of frequencies for all rows, and each needs its own."""

from functools import cache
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
