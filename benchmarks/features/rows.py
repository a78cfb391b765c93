"""What the benchmark runs: a suite is a model with its peer, and a row is one input size of one feature."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# A call has a method for each interface that offers its feature, which takes a Connection.
INTERFACES = ("grpc", "http", "client", "command")

# Takes calls, all at once, and gives the result of each.
Peer = Callable[[Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Row:
    name: str
    draw: Callable[[], Any]  # makes a call with a new input
    tolerance: float = 0  # of `measure.difference`
    calls: int = 1  # timed together
    callers: int = 1  # who share those calls
    repeats: int = 1  # in a turn, so that a short call is timed on warm threads
    warm_up: Callable[[], Any] | None = None  # a cheaper call than `draw` makes
    # Each interface gets inputs of its own, where a repeat would gain from a cache that no salt empties:
    # a chat's prefix, or the kernels that an encoder has compiled for a shape.
    own_inputs: bool = False


@dataclass(frozen=True)
class Suite:
    model: str | Callable[[Path], str]  # a hub id, or a function that saves a model among the peers' files
    peer_name: str
    load_peer: Callable[[str, Path], Peer]  # takes the model, and a folder for its conversion
    rows: Sequence[Row]
    flags: Sequence[str] = ()
    # More servers that take the same rows beside the same peer: each one's --quantize, and its tolerance.
    quantized: Mapping[str, float] = field(default_factory=dict)
