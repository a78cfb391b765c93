"""Copies tensors into the layout and the memory that the kernels read."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

from tokenwire_server.backends.batching.runners.native import abi

_CHUNK_BYTES = 64 * 2**20
_ALIGNMENT = 64


def huge_pages(size: int) -> Tensor:
    """Zeroed bytes that take no memory until they are written. Small pages would thrash the TLB."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # not every kernel has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Packer:
    """Owns the memory behind every address that it returns."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._chunks = [huge_pages(_CHUNK_BYTES)]
        self._used = 0

    def floats(self, values: Tensor, size: int | None = None) -> int:
        """The address of a float32 copy, padded with zeros to `size`."""
        copy = self._allocate(size or values.numel(), torch.float32)
        copy[: values.numel()] = values.flatten()
        return copy.data_ptr()

    def matrix(self, weight: Tensor, bias: Tensor | None = None) -> abi.Matrix:
        """Pack [outputs, depth] weights as the panels of csrc/matmul.h."""
        lanes, strip = self._lanes, 4 * self._lanes
        outputs, depth = weight.shape
        whole = outputs // strip * strip
        padded = -(-outputs // strip) * strip
        packed = self._allocate(padded * depth, weight.dtype)
        # Only the last strip is padded, which spares a second copy of a large matrix.
        tail = torch.nn.functional.pad(weight[whole:], (0, 0, 0, padded - outputs))
        order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
        for rows, target in ((weight[:whole], packed[: whole * depth]), (tail, packed[whole * depth :])):
            panels = rows.reshape(len(rows) // (2 * lanes), 2, lanes, depth).permute(order)
            target.view(panels.shape).copy_(panels)
        return abi.Matrix(
            weights=packed.data_ptr(),
            bias=None if bias is None else self.floats(bias, padded),
            outputs=padded,
            depth=depth,
            format=abi.FORMATS[weight.dtype],
        )

    def _allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if self._used + size > len(self._chunks[-1]):
            self._chunks.append(huge_pages(max(size, _CHUNK_BYTES)))
            self._used = 0
        start = self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._chunks[-1][start : start + size].view(dtype)
