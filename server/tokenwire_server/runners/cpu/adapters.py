"""Adapters in the form that the C++ decoder reads."""

from ctypes import CDLL

from tokenwire_server.models.adapters.low_rank import Updates
from tokenwire_server.runners.cpu import abi
from tokenwire_server.runners.cpu.packing import Packer
from tokenwire_server.runners.cpu.weights import PackedWeights


class PackedAdapter:
    """An update for each linear layer. It owns its memory, which goes with the last request that uses it."""

    def __init__(self, updates: Updates, base: PackedWeights, library: CDLL) -> None:
        self._packer = packer = Packer(library)
        self.rank = max((len(update.down) for update in updates.values()), default=0)
        self.table = (abi.LowRank * len(base.matrices))()
        for path, update in updates.items():
            down = packer.matrix(update.down, whole_strips=False)  # the parts of a fused layer share it
            for part in base.parts[path]:
                rows = part.rows()
                up = packer.matrix(update.up[rows])
                self.table[base.numbers[part]] = abi.LowRank(
                    down=down,
                    up=up,
                    gain=None if update.gain is None else packer.floats(update.gain[rows], up.outputs),
                    shift=None if update.shift is None else packer.floats(update.shift[rows], up.outputs),
                )
