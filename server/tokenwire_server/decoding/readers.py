"""The readers of a PrefillJob: a reply's logprobs from logits, and a pooled vector from hidden states."""

from collections.abc import Sequence

import numpy as np

from tokenwire_server.api.pooling import Pooling, Vector
from tokenwire_server.decoding.sampler_io import Logits


class ReplyReader:
    """The logprob of each target. The row at `first_row` predicts the first."""

    def __init__(self, first_row: int, targets: Sequence[int]) -> None:
        self.first_row = first_row
        self._targets = targets
        self._logprobs = np.empty(len(targets), np.float32)

    def read(self, rows: Logits, position: int) -> None:
        # Row by row, to stay in the CPU's cache.
        for index, row in enumerate(rows, position - self.first_row):
            shifted = row - row.max()
            self._logprobs[index] = shifted[self._targets[index]] - np.log(np.exp(shifted).sum())

    def result(self) -> Vector:
        return self._logprobs


class PoolingReader:
    """Pools the hidden states of `length` tokens, leaving out the first `skipped`. It keeps no rows."""

    def __init__(self, pooling: Pooling, length: int, skipped: int = 0) -> None:
        self.first_row = length - 1 if tuple(pooling.modes) == ("lasttoken",) else skipped
        self._pooling = pooling
        self._length = length
        self._pooled: dict[str, Vector] = {}

    def read(self, rows: Logits, position: int) -> None:
        for mode in dict.fromkeys(self._pooling.modes):
            before = self._pooled.get(mode)
            if mode == "cls":
                pooled = rows[0].copy() if before is None else before
            elif mode == "lasttoken":
                pooled = rows[-1].copy()
            elif mode == "max":
                pooled = rows.max(axis=0) if before is None else np.maximum(before, rows.max(axis=0))
            else:
                pooled = (rows * self._weights(mode, position, len(rows))).sum(axis=0)
                pooled = pooled if before is None else before + pooled
            self._pooled[mode] = pooled

    def result(self) -> Vector:
        vector = np.concatenate([self._pooled[mode] for mode in self._pooling.modes])
        self._pooled.clear()
        for step in self._pooling.steps:
            vector = step(vector)
        return vector

    def _weights(self, mode: str, position: int, count: int) -> Vector | float:
        """The weights of `count` rows in one of the means."""
        total = self._length - self.first_row
        if mode != "weightedmean":
            return 1 / total if mode == "mean" else float(total**-0.5)
        positions = np.arange(position + 1, position + count + 1, dtype=np.float32)  # counted from 1
        return positions[:, None] / (total * (self.first_row + 1 + self._length) / 2)
