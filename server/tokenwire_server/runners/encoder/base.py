"""What the runners of an Encoder share: they take inputs as lists of ids, and compute on packed rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from tokenwire_server.decoding.sampler_io import Logits
from tokenwire_server.models.encoder import Encoder, PackedInputs


class EncoderRunner(ABC):
    """A PassRunner for requests without a named adapter. One thread may use it at a time."""

    def __init__(self, encoder: Encoder) -> None:
        self.has_own_head, self._pad_position = bool(encoder.classifier), encoder.pad_position
        self._first_token_only = encoder.first_token_only
        self._table_sizes = [len(table) for table in encoder.tables]

    def passes(self, lengths: Sequence[int]) -> list[range]:
        return [range(len(lengths))]

    def run(
        self, token_ids: Sequence[Sequence[int]], type_ids: Sequence[Sequence[int]], adapter: None = None
    ) -> list[Logits]:
        inputs = PackedInputs(token_ids, type_ids, self._pad_position)
        # OpenVINO would take zeros for such a row, and CUDA would fail for good.
        if any(
            largest >= size for largest, size in zip(inputs.ids.max(axis=1), self._table_sizes, strict=False)
        ):
            raise IndexError("a token, a position or a token type has no embedding")
        rows = self._rows(inputs)
        return list(rows) if self._first_token_only else np.split(rows, inputs.starts[1:])

    @abstractmethod
    def _rows(self, inputs: PackedInputs) -> Logits:
        """A row of scores for each input, or else a row of scores or a hidden state for each token."""
