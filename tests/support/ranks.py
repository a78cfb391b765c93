"""Other ways to start the ranks of --tensor-parallel, and the size of a rank's shard."""

import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from socket import SHUT_RDWR, socket

from torch import Tensor

from tokenwire_server.config.settings import Config
from tokenwire_server.hf.checkpoint import Checkpoint
from tokenwire_server.models.sharding import Shard
from tokenwire_server.startup.parallel.follower import Follower


class RankThread:
    """Stands in for a rank's process behind the same socket and collectives, and spares it the imports."""

    def __init__(self, rank, connection, meeting_file):
        self.follower = Follower(rank, meeting_file)
        self._socket = socket(fileno=os.dup(connection.fileno()))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        with self._socket, Connection(os.dup(self._socket.fileno())) as own, suppress(EOFError, OSError):
            self.follower.serve(own)
        vars(self.follower).clear()  # closes its side of the collectives, as a process's end does

    def kill(self):
        with suppress(OSError):
            self._socket.shutdown(SHUT_RDWR)

    def wait(self):
        self._thread.join()


def weight_share(folder, ranks):
    """The bytes that the first rank holds, which has the most, over those of the whole model."""
    model = Checkpoint(Config(str(folder))).take_plain()

    def size(weights):
        read = [entry.read() for entry in set(weights.entries.values())]
        parts = (
            part for each in read for part in ([each] if isinstance(each, Tensor) else vars(each).values())
        )
        return sum(part.untyped_storage().nbytes() for part in parts if isinstance(part, Tensor))

    return size(Shard(model.spec, model.weights, 0, ranks).weights) / size(model.weights)


if __name__ == "__main__":  # a rank's process, on the simulated GPU
    import pytest

    from tests.support.simulated_gpu import simulate
    from tokenwire_server import rank_main

    simulate(pytest.MonkeyPatch())
    sys.exit(rank_main.main())
