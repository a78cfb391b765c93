"""A rope's cosines and sines for every position, as the C++ decoder reads them."""

import torch

from tokenwire_server.models.rope import cos_sin, frequency_table
from tokenwire_server.models.spec import Rope
from tokenwire_server.runners.cpu import abi
from tokenwire_server.runners.cpu.packing import huge_pages

_SLICE_ROWS = 2048


class RopeTable:
    """Filled as far as sequences have reached, since a whole context's table can take a gigabyte."""

    def __init__(self, rope: Rope, context: int) -> None:
        pairs = len(rope.frequencies)
        self.size = context + (rope.switch or 0)
        self._rope = rope
        self._rows = huge_pages(self.size * 2 * pairs * 4).view(torch.float32).view(self.size, 2 * pairs)
        self._filled = 0
        self.struct = abi.Rope(self._rows.data_ptr(), pairs, rope.interleaved)

    def fill_through(self, rope_position: int) -> None:
        if rope_position >= self.size:
            raise IndexError(f"a rope position is outside 0 to {self.size - 1}")
        while self._filled <= rope_position:
            positions = torch.arange(self._filled, min(self._filled + _SLICE_ROWS, self.size))
            angles = cos_sin(self._rope, positions, frequency_table(self._rope))
            self._rows[self._filled : self._filled + len(positions)] = torch.cat(angles, dim=1)
            self._filled += len(positions)
