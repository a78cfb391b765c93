"""The processes of the ranks after the first. They are in its process group, and end with it."""

import logging
import os
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

import torch

from tokenwire_server.api.errors import DeviceLostError, LoadError, cause_of
from tokenwire_server.models.lora.low_rank import Updates
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.parallel.collectives import Group
from tokenwire_server.runners.torch.parallel.followers import Followers
from tokenwire_server.startup.parallel.channel import Call, Failure, packed

log = logging.getLogger(__name__)

_CLOSED = "the ranks have been closed"
RANK_MODULE = "tokenwire_server.rank_main"
_CAUSE_SECONDS = 1  # a collective can fail here before the rank that failed has said why


def spawn(rank: int, connection: Connection, meeting_file: int) -> subprocess.Popen[bytes]:
    files = [connection.fileno(), meeting_file]
    command = [sys.executable, "-P", "-m", RANK_MODULE, *map(str, [rank, *files])]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=files)


class FollowerProcesses(Followers):
    group: Group  # once they have met

    def __init__(self, ranks: int) -> None:
        self.count = ranks - 1
        # It has no name, so nothing is left behind and no other program can join.
        self._meeting_file = os.memfd_create("ranks")
        self._numbers, self._new_numbers = weakref.WeakKeyDictionary[PlacedAdapter, int](), count()
        self._forgotten = deque[int]()
        self._sending, self._asking = threading.Lock(), threading.Lock()  # adapters load on another thread
        self._is_repeating = False
        self._lost = threading.Event()
        self._connections: list[Connection] = []
        self._answers = [SimpleQueue[Any]() for _ in range(self.count)]
        self._processes = []
        for rank in range(1, ranks):
            ours, theirs = Pipe()
            with theirs:
                self._processes.append(spawn(rank, theirs, self._meeting_file))
            self._connections.append(ours)
            threading.Thread(target=self._listen, args=[rank], name=f"rank {rank}", daemon=True).start()

    def meet(self, device: torch.device) -> None:
        with self.repeating("meet", self.count + 1):
            self.group = Group(self._meeting_file, 0, self.count + 1, device)

    @contextmanager
    def repeating(self, call: str, *arguments: Any) -> Iterator[None]:
        if self._is_repeating:
            self._check()
            yield
            return
        self._send(Call(call, arguments))
        self._is_repeating = True
        try:
            yield
        except Exception as error:
            self._lost.wait(_CAUSE_SECONDS)
            self._lose(f"rank 0 has failed: {cause_of(error)}")
            raise DeviceLostError(self.loss) from error
        finally:
            self._is_repeating = False

    def ask(self, call: str, *arguments: Any) -> list[Any]:
        with self._asking:
            self._send(Call(call, arguments, is_answered=True))
            answers = [queue.get() for queue in self._answers]
        self._check()
        for rank, answer in enumerate(answers, 1):
            if isinstance(answer, Failure):
                raise LoadError(f"on rank {rank}, {answer.cause}")
        return answers

    def place(self, adapter: PlacedAdapter, updates: Updates) -> None:
        number = self._numbers[adapter] = next(self._new_numbers)
        weakref.finalize(adapter, self._forgotten.append, number)
        self.ask("place", number, updates)

    def close(self) -> None:
        self._lose(_CLOSED)
        for process in self._processes:
            process.wait()

    def _check(self) -> None:
        if self.loss:
            raise DeviceLostError(self.loss)

    def _send(self, call: Call) -> None:
        self._check()
        with self._sending:
            forgotten = [Call("forget", (self._forgotten.popleft(),)) for _ in range(len(self._forgotten))]
            message = packed([*forgotten, call], self._numbers)
            for connection in self._connections:
                with suppress(OSError):  # its listener reports the loss
                    connection.send_bytes(message)

    def _listen(self, rank: int) -> None:
        cause = "has ended"
        with suppress(EOFError, OSError):
            while (message := self._connections[rank - 1].recv())[0]:
                self._answers[rank - 1].put(message[1])
            cause = f"has failed: {message[1].cause}"
        self._lose(f"rank {rank} {cause}")
        self._answers[rank - 1].put(None)

    def _lose(self, cause: str) -> None:
        """End every rank, so that none waits in a collective for ever."""
        if self.loss:
            return
        self.loss = cause
        log.log(logging.DEBUG if cause == _CLOSED else logging.ERROR, "%s", cause)
        self._lost.set()
        for process in self._processes:
            process.kill()
        if hasattr(self, "group"):
            self.group.abort()
