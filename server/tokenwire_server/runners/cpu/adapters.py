"""Adapters in the form that the C++ decoder reads."""

from collections.abc import Sequence
from ctypes import CDLL

from tokenwire_server.models.adapters.low_rank import Updates
from tokenwire_server.runners.cpu import abi
from tokenwire_server.runners.cpu.packing import Packer


class PackedAdapter:
    """Owns its memory, which goes when the last request that uses it does."""

    def __init__(self, updates: Updates, paths: Sequence[str], library: CDLL) -> None:
        self._packer = packer = Packer(library)
        self.rank = max((len(update.down) for update in updates.values()), default=0)
        self.table = (abi.LowRank * len(paths))()
        numbers = {path: number for number, path in enumerate(paths)}
        for path, update in updates.items():
            up = packer.matrix(update.up)
            self.table[numbers[path]] = abi.LowRank(
                down=packer.matrix(update.down, whole_strips=False),
                up=up,
                gain=None if update.gain is None else packer.floats(update.gain, up.outputs),
                shift=None if update.shift is None else packer.floats(update.shift, up.outputs),
            )
