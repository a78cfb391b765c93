"""The process of a tensor-parallel rank. The engine process starts it, with its number and two files."""

import os
import select
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from tokenwire_server.config.process import forbid_hub_kernels, set_log_level, set_up_process


def _end_with(link: int) -> None:
    """The main thread may be waiting in a collective for the very process that has died."""
    (poll := select.poll()).register(link, select.POLLHUP)
    poll.poll()
    os._exit(1)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the front end needs every rank for its drain
        signal.signal(number, lambda *_: None)
    rank, link, meeting_file = map(int, sys.argv[1:])
    os.set_inheritable(link, False)
    threading.Thread(target=_end_with, args=[link], daemon=True).start()
    set_up_process()
    set_log_level("error")  # the first rank logs the same
    forbid_hub_kernels()
    from tokenwire_server.startup.parallel.follower import Follower

    with suppress(EOFError, ConnectionError):
        Follower(rank, meeting_file).serve(Connection(link))
    os._exit(1)


if __name__ == "__main__":
    main()
