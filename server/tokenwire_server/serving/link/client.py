"""The front end's side of the link: sends commands, and hands each event to its call."""

import asyncio
import pickle
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from tokenwire_server.api.errors import RequestError, StartupError, UnavailableError
from tokenwire_server.api.reply import Chunk
from tokenwire_server.config.settings import Config
from tokenwire_server.engine.backend import Status
from tokenwire_server.serving.link import messages as m
from tokenwire_server.serving.memory.buffers import Reservation

# Takes what a call waits for, with the time at which the engine process sent it.
Receive = Callable[[Chunk | m.Answer | RequestError, float], None]

ENDED = "the engine process has ended"
_STATUS_SECONDS = 1.0


class RemoteCall:
    """A call's work in the engine process."""

    def __init__(
        self, client: "EngineClient", number: int, reservation: Reservation, receive: Receive
    ) -> None:
        self._client, self._number, self._reservation, self._receive = client, number, reservation, receive
        self.has_started = False  # whether the model has begun on it

    def start(self) -> None:
        self._client.send(self._number, m.Start())

    def cancel(self) -> None:
        if self._client.calls.pop(self._number, None):
            self._client.send(self._number, m.Cancel())

    def handle(self, event: m.CallEvent, sent: float) -> None:
        match event:
            case list():
                self._receive(m.unpacked(event), sent)
            case m.Began():
                self.has_started = True
            case m.Take(size, what):
                self._client.send(self._number, m.Granted(self._reservation.try_take(size, what)))
            case m.GiveBack(size):
                self._reservation.give_back(size)
            case _:
                if m.ends_call(event):
                    del self._client.calls[self._number]
                self._receive(event, sent)


class EngineClient(asyncio.Protocol):
    """Build and use it on the event loop. Commands never block."""

    def __init__(self) -> None:
        self.serving: m.Serving | None = None
        self.calls: dict[int, RemoteCall] = {}
        self.ended = asyncio.Event()
        self._settled = asyncio.Event()  # the model is ready, or never will be
        self._failure: StartupError | None = None
        self._numbers = count(m.NO_CALL + 1)
        self._unread = bytearray()
        self._transport: asyncio.Transport | None = None
        self.status = Status()
        self._has_status = asyncio.Event()
        self._asked: float | None = None  # when the status was asked for, until it comes

    async def connect(self, connection: socket.socket, config: Config) -> None:
        """Have the engine process load the model."""
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=connection)
        self._transport.write(m.framed(config))

    async def loaded(self) -> None:
        """Wait until the model is ready, or the process has ended. Raises if the model cannot be served."""
        await self._settled.wait()
        if self._failure:
            raise self._failure

    async def close(self, seconds: float) -> None:
        """End the link, and give the engine process `seconds` to follow."""
        if transport := self._transport:
            self._transport = None
            with suppress(TimeoutError, OSError):
                transport.write_eof()
                await asyncio.wait_for(self.ended.wait(), seconds)
            transport.abort()

    def open(self, opened: m.Open, reservation: Reservation, receive: Receive) -> RemoteCall:
        if not self._transport:
            raise UnavailableError(ENDED)
        number = next(self._numbers)
        self.calls[number] = call = RemoteCall(self, number, reservation, receive)
        self.send(number, opened)
        return call

    def hold(self, hold: m.Hold) -> int:
        self.send(number := next(self._numbers), hold)
        return number

    def send(self, number: int, command: m.Command) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(m.framed((number, command)))

    async def refresh_status(self) -> None:
        """Ask for the backend's status. If the answer is slow to come, the previous status stays."""
        if self.serving and not self.ended.is_set():
            if self._asked is None:
                self._asked = time.monotonic()
                self._has_status.clear()
                self.send(m.NO_CALL, m.AskStatus())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_status.wait(), _STATUS_SECONDS)

    @property
    def stalled_seconds(self) -> float:
        """The longer of the backend's own stall and the engine process's silence."""
        return max(self.status.stalled_seconds, time.monotonic() - (self._asked or time.monotonic()))

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        while len(unread) >= (body := start + m.HEADER.size):
            if len(unread) < (end := body + m.HEADER.unpack_from(unread, start)[0]):
                break
            sent, events = pickle.loads(unread[body:end])
            for number, event in events:
                if call := self.calls.get(number):
                    call.handle(event, sent)
                elif number == m.NO_CALL:
                    self._note(event)
            start = end
        del unread[:start]

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        for event in (self.ended, self._settled, self._has_status):
            event.set()
        for call in [*self.calls.values()]:
            call.handle(UnavailableError(ENDED), time.monotonic())

    def _note(self, event: object) -> None:
        match event:
            case m.Logged(text) if sys.stderr:
                sys.stderr.write(text)
            case Status():
                self.status, self._asked = event, None
                self._has_status.set()
            case m.Serving():
                self.serving = event
                self._settled.set()
            case StartupError():
                self._failure = event
                self._settled.set()
