"""What `--dtype auto` computes in on a GPU, where float16 may overflow and old cards have no bfloat16."""

import logging

import torch

from tokenwire_server.models import gpu, placement
from tokenwire_server.startup.candidates import Candidate

log = logging.getLogger(__name__)

# The largest activations come with a text's first token and its punctuation, so any text shows their scale.
_SAFE_PEAK = torch.finfo(torch.float16).max / 4


def use_float16_if_safe(candidate: Candidate, flag: str) -> None:
    """Use float16 where it was saved or a card has no bfloat16, unless activations come near its limit."""
    is_old, dtype = not all(map(gpu.is_ampere_or_newer, candidate.checkpoint.devices)), candidate.dtype
    if flag != "auto" or not (dtype == torch.float16 or (is_old and dtype == torch.bfloat16)):
        return
    if (peak := candidate.largest_activation()) <= _SAFE_PEAK:
        candidate.cast(torch.float16)
        log.info("computing in float16; the largest activation seen is %.0f", peak)
        return
    if dtype == torch.float16:
        candidate.cast(torch.float32)
    log.warning(
        "computing in %s, without tensor cores: an activation of %.0f is too large for float16",
        placement.dtype_name(candidate.dtype),
        peak,
    )
