"""The contract between the engine and a runner: a batch goes in and logits come out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.image_inputs import PlacedImage
from tokenwire_server.decoding.host_sampling import sample_rows
from tokenwire_server.decoding.sampler_io import Draws, Logits, SamplerInput, SamplerOutput
from tokenwire_server.engine.image_rows import ImageRows, lay_out

# Tokens in a block of the KV cache. Position p of a sequence lives in its block p // 16, at p % 16.
BLOCK_TOKENS = 16
_UNSAMPLED = SamplerOutput(0)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def placeholder_id(row: int) -> int:
    """The negative id of a token that the step in flight is sampling from this row of its logits."""
    return -1 - row


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's tokens in a step. The KV cache already holds everything before `start`."""

    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]
    logit_count: int  # logits are computed for this many of the last tokens
    adapter: Any = None  # as the runner's `prepare` made it
    rope_offset: int = 0  # LongRoPE's original length, once the sequence is longer than that
    # For a recurrent model: the slot with the state before the span (unread at 0), and the one for after it.
    state_slots: Sequence[int] = (0, 1)
    # The sliding-window layers' block table, if not `blocks`. Entries before the window are arbitrary.
    window_blocks: Sequence[int] = ()
    images: Sequence[PlacedImage] = ()  # all of the sequence's
    # An encoder-decoder model's sequence starts with the encoder's tokens, which are always in one span
    # with the decoder's first. Their slots in the KV cache hold the keys and values of cross-attention.
    encoder_length: int = 0
    # In a beam search, the decoder's tokens are a tree. This has each one's parent among them, or -1.
    parents: Sequence[int] = ()


class Spans(NamedTuple):
    """The fields of several Spans, as columns."""

    starts: Sequence[int]
    lengths: Sequence[int]
    logit_counts: Sequence[int]
    adapters: Sequence[Any]
    rope_offsets: Sequence[int]
    state_slots: Sequence[Sequence[int]] | None  # None if the model has no recurrent state
    images: Sequence[Sequence[PlacedImage]]
    encoder_lengths: Sequence[int]
    parents: Sequence[Sequence[int]]


@dataclass(frozen=True, slots=True)
class Batch:
    """Spans laid end to end, one row for each token."""

    token_ids: NDArray[np.int32]  # [rows]; only a runner that overlaps steps is given placeholder ones
    positions: NDArray[np.int32]  # [rows]
    rope_positions: NDArray[np.int32]  # [rows]; the position plus the rope offset, or as images move it
    row_starts: NDArray[np.int32]  # [spans + 1]; span i is rows row_starts[i] to row_starts[i + 1]
    block_tables: NDArray[np.int32]  # entries past a span's own are arbitrary
    window_tables: NDArray[np.int32]  # the same for sliding layers
    state_slots: NDArray[np.int32]  # [spans, 2]
    logit_rows: NDArray[np.int32]  # ascending; may be empty
    adapters: Sequence[Any]  # [spans]
    images: ImageRows | None = None
    draws: Draws | None = None  # lets a runner sample in the same launch
    encoder_lengths: Sequence[int] = ()  # [spans]
    parents: Sequence[Sequence[int]] = ()  # [spans]

    def slots(self, ahead: int = 0) -> NDArray[np.int32]:
        """Each row's slot among the full-attention blocks, or that of the position `ahead` of it."""
        spans = np.arange(len(self.block_tables)).repeat(np.diff(self.row_starts))
        blocks, offsets = np.divmod(self.positions + ahead, BLOCK_TOKENS)
        slots: NDArray[np.int32] = self.block_tables[spans, blocks] * BLOCK_TOKENS + offsets
        return slots

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        block_tables = window_tables = _table([span.blocks for span in spans])
        if any(span.window_blocks for span in spans):
            window_tables = _table([span.window_blocks for span in spans], block_tables.shape[1])
        columns = Spans(
            [span.start for span in spans],
            [len(span.token_ids) for span in spans],
            [span.logit_count for span in spans],
            [span.adapter for span in spans],
            [span.rope_offset for span in spans],
            [span.state_slots for span in spans],
            [span.images for span in spans],
            [span.encoder_length for span in spans],
            [span.parents for span in spans],
        )
        token_ids = [token_id for span in spans for token_id in span.token_ids]
        return cls.laid_out(token_ids, columns, block_tables, window_tables)

    @classmethod
    def laid_out(
        cls,
        token_ids: Sequence[int],
        spans: Spans,
        block_tables: NDArray[np.int32],
        window_tables: NDArray[np.int32],
        draws: Draws | None = None,
    ) -> Self:
        starts, lengths, logit_counts = np.array([spans.starts, spans.lengths, spans.logit_counts], np.int32)
        row_starts, rows = np.zeros(len(lengths) + 1, np.int32), np.arange(len(token_ids), dtype=np.int32)
        lengths.cumsum(out=row_starts[1:])
        positions = rows + (starts - row_starts[:-1]).repeat(lengths)
        rope_positions = positions.copy()
        if any(spans.rope_offsets):
            rope_positions += np.repeat(spans.rope_offsets, lengths)
        image_rows = None
        if any(spans.images):
            image_rows = lay_out(spans.images, row_starts.tolist(), positions.tolist(), rope_positions)
        slots = (
            np.array(spans.state_slots, np.int32)
            if spans.state_slots
            else np.zeros((len(starts), 2), np.int32)
        )
        return cls(
            token_ids=np.array(token_ids, np.int32),
            positions=positions,
            rope_positions=rope_positions,
            row_starts=row_starts,
            block_tables=block_tables,
            window_tables=window_tables,
            state_slots=slots,
            logit_rows=rows[rows >= (row_starts[1:] - logit_counts).repeat(lengths)],
            adapters=spans.adapters,
            images=image_rows,
            draws=draws,
            encoder_lengths=spans.encoder_lengths,
            parents=spans.parents,
        )


def _table(rows: Sequence[Sequence[int]], width: int = 0) -> NDArray[np.int32]:
    table = np.zeros((len(rows), width or max(map(len, rows))), np.int32)
    for blocks, row in zip(rows, table, strict=True):
        row[: len(blocks)] = blocks
    return table


class StepLogits(Protocol):
    """A step's logits, one row for each of the batch's `logit_rows`, wherever the runner computed them.

    They are valid until the runner's next step. On a device, a fault of the step may show only here.
    """

    def sample(
        self, rows: Sequence[int], edits: Mapping[int, SamplerInput]
    ) -> Callable[[], list[SamplerOutput]]:
        """Queue the sampling of these rows, which are ascending, and return what waits for their tokens.

        A row that has no entry in `edits` is sampled as the batch's `draws` say. A row after a wrong guess
        may get any token. The wait stays valid after the runner's next step has been queued.
        """

    def fetch(self, start: int = 0, end: int | None = None) -> Logits:
        """Rows of logits on the host, as [rows, vocabulary]."""


@dataclass(frozen=True, slots=True)
class HostLogits:
    """StepLogits in the host's memory."""

    values: Logits
    draws: Draws | None = None

    def sample(
        self, rows: Sequence[int], edits: Mapping[int, SamplerInput]
    ) -> Callable[[], list[SamplerOutput]]:
        guesses = self.draws.guesses if self.draws else {}
        outputs, due = dict.fromkeys(rows, _UNSAMPLED), [row for row in rows if row not in guesses]
        while due:  # a draft's rows go one by one, so that those after a wrong guess cost nothing
            outputs.update(zip(due, sample_rows(self.values, due, edits, self.draws), strict=True))
            due = [row + 1 for row in due if guesses.get(row + 1) == outputs[row].token_id]
            due = [row for row in due if row in outputs]
        return lambda: [*outputs.values()]

    def fetch(self, start: int = 0, end: int | None = None) -> Logits:
        return self.values[start:end]


@dataclass(frozen=True)
class KVCacheSpec:
    """The sizes of a model's KV blocks and recurrent state."""

    full_bytes: int  # one block over the full-attention layers
    window_bytes: int = 0  # one block over the sliding-window layers
    window: int = 0  # the widest sliding window, in tokens
    state_bytes: int = 0  # one sequence's recurrent state

    @property
    def block_bytes(self) -> int:
        """A block over all layers."""
        return self.full_bytes + self.window_bytes


class Runner(Protocol):
    """Computes a model's forward pass, and owns its weights and KV cache. One thread calls it at a time."""

    @property
    def cache_spec(self) -> KVCacheSpec: ...

    def allocate(self, block_count: int, state_count: int, window_count: int = 0) -> None:
        """Replace the cache. Sliding layers get `window_count` blocks, or else as many as the others."""

    def run(self, batch: Batch) -> StepLogits:
        """Store the batch's keys, values and states, and compute the logits that it asks for.

        Running a span again is harmless, since it never writes the state that it reads. A block past a
        sequence's end holds anything, NaN included, and that must not reach its logits.
        """
