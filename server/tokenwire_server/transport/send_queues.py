"""Waits for what the kernel has yet to deliver. A process that exits before that can cut a finished reply."""

import asyncio
import fcntl
import termios
from collections.abc import Container
from contextlib import suppress

import psutil

_POLL_SECONDS = 0.02


async def wait_until_acknowledged(ports: Container[int], seconds: float) -> None:
    """Wait until each connection to these ports has had an empty send queue, for `seconds` at most."""
    with suppress(TimeoutError, psutil.Error, OSError):
        async with asyncio.timeout(seconds):
            connections = await asyncio.to_thread(psutil.Process().net_connections, "tcp")
            waiting = [each.fd for each in connections if each.raddr and each.laddr.port in ports]
            while waiting := list(filter(_has_unacknowledged_bytes, waiting)):
                await asyncio.sleep(_POLL_SECONDS)


def _has_unacknowledged_bytes(descriptor: int) -> bool:
    try:
        return any(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))
    except OSError:  # the socket has been closed, or this is not Linux
        return False
