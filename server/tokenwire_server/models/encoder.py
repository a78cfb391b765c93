"""A BERT-like encoder as plain data, and a pass of inputs laid end to end, with no padding between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Activation = Literal["none", "gelu", "gelu_tanh", "relu", "tanh"]
Indices = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor
    activation: Activation = "none"


@dataclass(frozen=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    epsilon: float


@dataclass(frozen=True)
class EncoderLayer:
    """Attention and an MLP. Each is added to its input, and the sum is normalized."""

    qkv: Dense
    output: Dense
    attention_norm: LayerNorm
    up: Dense
    down: Dense
    mlp_norm: LayerNorm


@dataclass(frozen=True)
class Encoder:
    tables: Sequence[Tensor]  # summed embeddings: of tokens, of positions and, if it has them, of token types
    embedding_norm: LayerNorm
    layers: Sequence[EncoderLayer]
    heads: int
    classifier: Sequence[Dense] = ()  # applied to the last layer's rows
    first_token_only: bool = False  # whether no other row of an input reaches the classifier
    # RoBERTa's positions count from after this id, and a token with this id has it as its position too.
    pad_position: int | None = None
    # MPNet's addition to attention scores, [heads, 2n + 1]. Column n + d is for a key d after its query.
    relative_bias: Tensor | None = None


class PackedInputs:
    """The tokens of several inputs as the rows of one pass."""

    def __init__(
        self, token_ids: Sequence[Sequence[int]], type_ids: Sequence[Sequence[int]], pad_position: int | None
    ) -> None:
        self.lengths = np.array([len(each) for each in token_ids], np.int32)
        self.starts: Indices = self.lengths.cumsum(dtype=np.int32) - self.lengths
        tokens = np.fromiter(chain.from_iterable(token_ids), np.int32)
        row_starts = self.starts.repeat(self.lengths)
        self.ids: Indices = np.zeros((3, len(tokens)), np.int32)  # a row for each of an Encoder's tables
        self.ids[0], self.ids[1] = tokens, np.arange(len(tokens)) - row_starts
        if pad_position is not None:
            counts = np.concatenate([[0], (is_text := tokens != pad_position).cumsum()])
            self.ids[1] = (counts[1:] - counts[row_starts]) * is_text + pad_position
        for start, types in zip(self.starts, type_ids, strict=True):
            self.ids[2, start : start + len(types)] = types
