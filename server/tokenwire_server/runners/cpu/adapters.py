"""Adapters in the form that the C++ decoder reads."""

from ctypes import CDLL

from tokenwire_server.models.lora.low_rank import LowRank, Updates
from tokenwire_server.runners.cpu import abi
from tokenwire_server.runners.cpu.packing import Packer
from tokenwire_server.runners.cpu.weights import PackedWeights


class PackedAdapter:
    """An update for each linear layer and expert. It owns its memory, which goes with its last request."""

    def __init__(self, updates: Updates, base: PackedWeights, library: CDLL) -> None:
        self._packer = Packer(library)
        self.rank = max((update.rank for update in updates.values()), default=0)
        self.table = (abi.LowRank * len(base.matrices))()
        for path, update in updates.items():
            parts = [(base.numbers[part], part.rows()) for part in base.parts[path]]
            each = map(LowRank, update.down, update.up) if update.is_stacked else [update]
            for expert, own in enumerate(each):
                down = self._packer.by_vectors(own.down)  # a fused layer's parts share it
                for number, rows in parts:
                    self.table[number + expert] = self._entry(down, own, rows)

    def _entry(self, down: int, update: LowRank, rows: slice | list[int]) -> abi.LowRank:
        packer = self._packer
        up = packer.matrix(update.up[rows])
        return abi.LowRank(
            down=down,
            depth=update.down.shape[1],
            up=up,
            gain=None if update.gain is None else packer.floats(update.gain[rows], up.outputs),
            shift=None if update.shift is None else packer.floats(update.shift[rows], up.outputs),
        )
