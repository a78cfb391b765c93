"""Pickled messages between the first rank and another, over a socket that only they hold."""

import io
import pickle
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tokenwire_server.runners.torch.adapters import PlacedAdapter


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    is_answered: bool = False


class Failure(NamedTuple):
    """The answer to a call that has raised."""

    cause: str


def packed(calls: list[Call], numbers: Mapping[PlacedAdapter, int]) -> bytes:
    """An adapter goes by its number, since each rank has its own shard of it."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return numbers[value] if isinstance(value, PlacedAdapter) else None

    Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(calls)
    return buffer.getvalue()


def receive(connection: Connection, adapters: Mapping[int, PlacedAdapter]) -> list[Call]:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> PlacedAdapter:
            return adapters[number]

    calls: list[Call] = Unpickler(io.BytesIO(connection.recv_bytes())).load()
    return calls
