"""Times one row: the peer and each interface take turns, and are compared on the same inputs."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from benchmarks.features.connection import Connection
from benchmarks.features.rows import INTERFACES, Peer, Row

# A library's threads spin for a while after its work, and would take the cores from the next turn.
_SETTLE_SECONDS = 0.03


@dataclass
class Cell:
    """One interface of one server. The lists are paired by input."""

    seconds: list[float] = field(default_factory=list)
    peer_seconds: list[float] = field(default_factory=list)
    start_up_seconds: list[float] = field(default_factory=list)  # of the command
    difference: float = 0

    @property
    def ratio(self) -> float:
        return statistics.median(
            peer / own for peer, own in zip(self.peer_seconds, self.seconds, strict=True)
        )


def difference(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    """The share of texts that differ, or the largest difference between numbers."""
    left, right = np.asarray(ours), np.asarray(theirs)
    if left.shape != right.shape:
        return np.inf
    if left.dtype.kind == "U":
        return float(np.mean(left != right))
    return float(np.nan_to_num(np.abs(left - right), nan=np.inf).max())


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def _turn(side: Peer, inputs: Sequence[Sequence[Any]]) -> list[tuple[float, Any]]:
    time.sleep(_SETTLE_SECONDS)
    return [_timed(partial(side, calls)) for calls in inputs]


def measure(
    row: Row, peer: Peer, servers: Mapping[str, Connection], seconds: float
) -> dict[str, dict[str, Cell]]:
    """Runs rounds for about `seconds` a server, and at least one. Gives the cells by server and interface."""
    sample = row.draw()
    offered = [name for name in INTERFACES if hasattr(sample, name) and (row.calls == 1 or name != "command")]
    cells = {server: {name: Cell() for name in offered} for server in servers}
    sides = [(server, name) for server in servers for name in offered]
    with ThreadPoolExecutor(row.callers) as callers:

        def send(server: str, interface: str, calls: Sequence[Any]) -> list[Any]:
            each = callers.map if row.callers > 1 else map
            return list(each(lambda call: getattr(call, interface)(servers[server]), calls))

        def run_round(lineup: Sequence[tuple[str, str]]) -> None:
            inputs = [[row.draw() for _ in range(row.calls)] for _ in range(row.repeats)]
            expected = _turn(peer, inputs)
            for server, interface in lineup:
                cell, is_command = cells[server][interface], interface == "command"
                turn = _turn(partial(send, server, interface), inputs[-1:] if is_command else inputs)
                for (own, result), (peers, wanted) in zip(turn, expected[-len(turn) :], strict=True):
                    cell.seconds.append(own)
                    cell.peer_seconds.append(peers)
                    cell.difference = max(cell.difference, difference(result, wanted))
                if is_command:
                    cell.start_up_seconds.append(_timed(partial(servers[server].command, "health"))[0])

        for _ in range(row.repeats):
            warm_up = [(row.warm_up or row.draw)() for _ in range(row.callers)]
            peer(warm_up)
            for server, interface in sides:
                if interface != "command":
                    send(server, interface, warm_up)
        end, taken = time.monotonic() + seconds * len(servers), 0.0
        while time.monotonic() + taken / 2 < end or not taken:
            apart = [[side for side in sides if side[1] == name] for name in offered]
            lineups = apart if row.own_inputs else [sides]
            taken = sum(_timed(partial(run_round, lineup))[0] for lineup in lineups)
            sides = [*sides[1:], sides[0]]  # so that no side always follows the peer
    return cells
