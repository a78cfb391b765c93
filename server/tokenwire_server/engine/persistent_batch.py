"""The running sequences' block tables and sampling settings, in arrays that are updated in place."""

from collections import abc
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.decoding.sampler_io import SETTINGS, Draws
from tokenwire_server.engine.batch import Batch, Spans
from tokenwire_server.engine.sequence import Sequence


class Work(NamedTuple):
    """The tokens that the scheduler gives one sequence in a step."""

    sequence: Sequence
    start: int
    length: int  # tokens from `start` on, draft tokens included
    logit_count: int  # logits are computed for this many of the last tokens
    draft: abc.Sequence[int] = ()

    def with_draft(self, draft: abc.Sequence[int]) -> "Work":
        return Work(self.sequence, self.start, self.length + len(draft), 1 + len(draft), draft)


class PersistentBatch:
    """A row for each sequence that holds blocks. Entries past a sequence's blocks are stale."""

    def __init__(self, has_windows: bool) -> None:
        self._tables: NDArray[np.int32] = np.zeros((1 + has_windows, 0, 0), np.int32)  # [pool, row, block]
        self._settings = np.zeros((0, len(SETTINGS)))
        self._free: list[int] = []

    def add(self, sequence: Sequence) -> None:
        if not self._free:
            rows, more = len(self._settings), len(self._settings) + 1
            self._tables = np.pad(self._tables, ((0, 0), (0, more), (0, 0)))
            self._settings = np.pad(self._settings, ((0, more), (0, 0)))
            self._free = [*reversed(range(rows, rows + more))]
        sequence.row = self._free.pop()
        self._settings[sequence.row] = sequence.generation.sampler.settings if sequence.generation else 0
        self.extend(sequence, 0, 0)

    def extend(self, sequence: Sequence, known: int, known_in_window: int) -> None:
        """Copy the blocks that a sequence has gained since it had `known` and `known_in_window`."""
        if (row := sequence.row) is None:
            return
        blocks, in_window = sequence.blocks, sequence.window_blocks
        if len(blocks) > (width := self._tables.shape[2]):
            self._tables = np.pad(self._tables, ((0, 0), (0, 0), (0, max(len(blocks) - width, width))))
        self._tables[0, row, known : len(blocks)] = blocks[known:]
        if in_window:
            self._tables[1, row, known_in_window : len(in_window)] = in_window[known_in_window:]

    def remove(self, sequence: Sequence) -> None:
        if sequence.row is not None:
            self._free.append(sequence.row)
            sequence.row = None

    def batch_of(self, step: list[Work]) -> Batch:
        sequences, starts, lengths, logit_counts, drafts = zip(*step, strict=True)
        token_ids: list[int] = []
        for sequence, start, length, _, draft in step:
            token_ids += sequence.tokens[start : start + length]
            token_ids += draft
        rows = np.array([sequence.row for sequence in sequences])
        width = max([len(sequence.blocks) for sequence in sequences])
        tables = [table[rows, :width] for table in self._tables]
        spans = Spans(
            starts,
            lengths,
            logit_counts,
            [sequence.adapter_weights for sequence in sequences],
            [sequence.rope_offset for sequence in sequences],
            [sequence.state_slots for sequence in sequences] if sequences[0].state_slots else None,
            [sequence.images for sequence in sequences],
            [sequence.encoder_length for sequence in sequences],
            [sequence.search.parents if sequence.search else () for sequence in sequences],
        )
        draws = self._draws(sequences, rows, logit_counts, drafts)
        return Batch.laid_out(token_ids, spans, tables[0], tables[-1], draws)

    def _draws(
        self,
        sequences: abc.Sequence[Sequence],
        rows: NDArray[np.intp],
        logit_counts: abc.Sequence[int],
        drafts: abc.Sequence[abc.Sequence[int]],
    ) -> Draws | None:
        sampler = next((sequence.generation.sampler for sequence in sequences if sequence.generation), None)
        if not sampler:
            return None
        settings = self._settings[rows]
        if is_random := settings[:, 0].any():  # some row has a temperature; greedy rows use no random number
            settings[:, -1] = [sequence.next_uniform() for sequence in sequences]
        settings, guesses = settings.repeat(logit_counts, axis=0), dict[int, int]()
        for sequence, draft, end in compress(
            zip(sequences, drafts, accumulate(logit_counts), strict=True), drafts
        ):
            guesses.update(enumerate(draft, first := end - len(draft)))
            if is_random and (job := sequence.generation):
                settings[first:end, -1] = [job.sampler.uniform(1 + index) for index in range(len(draft))]
        return Draws(sampler.size, settings, guesses)
