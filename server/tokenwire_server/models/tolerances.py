"""How far two computations of one thing may differ, by the precision that they run in."""

from typing import NamedTuple

import torch


class Tolerances(NamedTuple):
    kernel: float  # a kernel's row from plain torch's, relative to its length: a few roundings
    answer: float  # a logprob from transformers', or a vector relative to its length
    logits: float  # a row of logits, relative to its spread. A wrong mask or a skipped layer gives about 1


_BY_PRECISION = {
    "float32": Tolerances(1e-3, 0.001, 0.002),
    "float16": Tolerances(5e-3, 0.02, 0.05),
    "bfloat16": Tolerances(3e-2, 0.1, 0.25),
    "int8": Tolerances(3e-2, 0.2, 0.25),
}


def tolerances(precision: torch.dtype | str) -> Tolerances:
    return _BY_PRECISION[str(precision).removeprefix("torch.")]
