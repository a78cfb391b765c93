"""A job that ends with its prompt: one input of Score, Classify or Embed."""

from typing import Protocol

import numpy as np

from tokenwire_server.api.errors import NonFiniteLogitsError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.api.request import Request
from tokenwire_server.decoding.job import Deliver, Job
from tokenwire_server.decoding.sampler_io import Logits


class Reader(Protocol):
    """Reduces the model's outputs for a prompt, from position `first_row` on, to a vector."""

    @property
    def first_row(self) -> int: ...

    def read(self, rows: Logits, position: int) -> None:
        """Take the next rows, of which the first is at `position`. They are valid only during the call."""

    def result(self) -> Logits: ...


class PrefillJob(Job):
    """Hands the model's outputs to a reader, and delivers one empty chunk when `values` is ready."""

    def __init__(self, request: Request, reader: Reader, deliver: Deliver) -> None:
        super().__init__(request, deliver)
        self.first_scored_row = reader.first_row
        self.values: Logits = np.empty(0, np.float32)
        self._reader = reader

    def score_prompt(self, rows: Logits, position: int) -> Chunk:
        if len(rows := rows[self.first_scored_row - position :]) and not self.over:
            self._reader.read(rows, self.first_scored_row)
            self.first_scored_row += len(rows)
            if self.first_scored_row == len(self.request.prompt_ids):
                self.finish(self._reader.result())
        return Chunk()

    def finish(self, values: Logits) -> None:
        if not np.isfinite(values).all():
            raise NonFiniteLogitsError
        if not self._ended:
            self.values = values
            self._ended = self.over = True
            self._deliver(Chunk())
