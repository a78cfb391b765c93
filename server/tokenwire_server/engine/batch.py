"""The contract between the engine and a runner: a batch goes in and logits come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.images import PlacedImage
from tokenwire_server.decoding.host_sampling import sample
from tokenwire_server.decoding.sampler_io import Logits, SamplerInput, SamplerOutput
from tokenwire_server.engine.images import ImageRows, lay_out

# Tokens in a block of the KV cache. Position p of a sequence lives in its block p // 16, at p % 16.
BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence. Everything before `start` is already in its blocks."""

    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]
    logit_count: int  # logits are wanted for this many of its last tokens
    adapter: Any = None  # as the runner's `prepare` made it
    rope_offset: int = 0  # for a sequence past the switch of a LongRoPE model, that switch
    # For a recurrent model: the slot with the state before the span (unread at 0), and the one for after it.
    state_slots: Sequence[int] = (0, 1)
    # For sliding layers, if they do not use `blocks`. Those before the window may hold anything.
    window_blocks: Sequence[int] = ()
    images: Sequence[PlacedImage] = ()  # all of the sequence's


@dataclass(frozen=True, slots=True)
class Batch:
    """Spans laid end to end, one row for each token."""

    token_ids: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows]
    rope_positions: NDArray[
        np.int32
    ]  # [rows]; each position plus its span's rope offset, or as images move it
    row_starts: NDArray[np.int32]  # [spans + 1]; span i is rows row_starts[i] to row_starts[i + 1]
    block_tables: NDArray[np.int32]  # [spans, most blocks], padded with 0
    window_tables: NDArray[np.int32]  # the same for sliding layers
    state_slots: NDArray[np.int32]  # [spans, 2]
    logit_rows: NDArray[np.int32]  # ascending; may be empty
    adapters: Sequence[Any]  # [spans]
    images: ImageRows | None = None

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        token_ids: list[int] = []
        positions: list[int] = []
        rope_positions: list[int] = []
        row_starts = [0]
        logit_rows: list[int] = []
        block_tables = np.zeros((len(spans), max(len(span.blocks) for span in spans)), np.int32)
        window_tables = block_tables
        if any(span.window_blocks for span in spans):
            window_tables = np.zeros_like(block_tables)
            for span, table in zip(spans, window_tables, strict=True):
                table[: len(span.window_blocks)] = span.window_blocks
        for span, table in zip(spans, block_tables, strict=True):
            token_ids += span.token_ids
            positions += range(span.start, span.start + len(span.token_ids))
            rope_start = span.start + span.rope_offset
            rope_positions += range(rope_start, rope_start + len(span.token_ids))
            row_starts.append(len(token_ids))
            logit_rows += range(len(token_ids) - span.logit_count, len(token_ids))
            table[: len(span.blocks)] = span.blocks
        ropes, images = np.array(rope_positions, np.int32), [span.images for span in spans]
        image_rows = lay_out(images, row_starts, positions, ropes) if any(images) else None
        return cls(
            token_ids=np.array(token_ids, np.int32),
            positions=np.array(positions, np.int32),
            rope_positions=ropes,
            row_starts=np.array(row_starts, np.int32),
            block_tables=block_tables,
            window_tables=window_tables,
            state_slots=np.array([span.state_slots for span in spans], np.int32),
            logit_rows=np.array(logit_rows, np.int32),
            adapters=[span.adapter for span in spans],
            images=image_rows,
        )


class StepLogits(Protocol):
    """A step's logits, one row for each of the batch's `logit_rows`, wherever the runner computed them.

    They are valid until the runner's next step. On a device, a fault of the step may show only here.
    """

    def sample(self, rows: Sequence[int], inputs: Sequence[SamplerInput]) -> list[SamplerOutput]:
        """A token from each of these rows, which are ascending."""

    def fetch(self, start: int = 0, end: int | None = None) -> Logits:
        """Rows of logits on the host, as [rows, vocabulary]."""


@dataclass(frozen=True, slots=True)
class HostLogits:
    """StepLogits in the host's memory."""

    values: Logits

    def sample(self, rows: Sequence[int], inputs: Sequence[SamplerInput]) -> list[SamplerOutput]:
        return [sample(self.values[row], each) for row, each in zip(rows, inputs, strict=True)]

    def fetch(self, start: int = 0, end: int | None = None) -> Logits:
        return self.values[start:end]


@dataclass(frozen=True)
class CacheLayout:
    """What a model's cache is made of, in bytes."""

    full_bytes: int  # a block of the layers that see the whole context
    window_bytes: int = 0  # a block of the sliding layers
    window: int = 0  # the widest of theirs, in tokens
    state_bytes: int = 0  # one sequence's recurrent state

    @property
    def block_bytes(self) -> int:
        """A block over all layers."""
        return self.full_bytes + self.window_bytes


class Runner(Protocol):
    """Computes a model's forward pass, and owns its weights and KV cache. One thread calls it at a time."""

    @property
    def layout(self) -> CacheLayout: ...

    def allocate(self, block_count: int, state_count: int, window_count: int = 0) -> None:
        """Replace the cache. Sliding layers get `window_count` blocks, or else as many as the others."""

    def run(self, batch: Batch) -> StepLogits:
        """Store the batch's keys, values and states, and compute the logits that it asks for.

        Running a span again is harmless, since it never writes the state that it reads. A block past a
        sequence's end holds anything, NaN included, and that must not reach its logits.
        """
