"""Copies tensors into the layout and the memory that the kernels read."""

import ctypes
import mmap
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenwire_server.backends.batching.runners.native import abi
from tokenwire_server.model.quantization import Quantized

_CHUNK_BYTES = 64 * 2**20
_ALIGNMENT = 64
_SLICE_ROWS = 1024


def huge_pages(size: int) -> Tensor:
    """Zeroed bytes that take no memory until they are written. Small pages would thrash the TLB."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # not every kernel has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def discard(tensor: Tensor) -> None:
    """Give a tensor's pages back and leave garbage in it. Freeing a part of a mapped file would not."""
    if not tensor.is_contiguous():
        return
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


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

    def matrix(self, weight: Tensor, whole_strips: bool = True) -> abi.Matrix:
        """Pack [outputs, depth] weights as csrc/panel.h describes."""
        step = (4 if whole_strips else 2) * self._lanes
        outputs = -(-len(weight) // step) * step
        return abi.Matrix(
            weights=self._panels(weight, outputs),
            outputs=outputs,
            depth=weight.shape[1] * (2 if weight.dtype == torch.uint8 else 1),
            format=abi.FORMATS[weight.dtype],
        )

    def quantized(self, parts: Quantized) -> abi.Matrix:
        matrix = self.matrix(parts.codes)
        matrix.scales = self._panels(parts.scales, matrix.outputs)
        matrix.values = None if parts.values is None else self.floats(parts.values)
        matrix.block_shift = (matrix.depth // parts.scales.shape[1] - 1).bit_length()
        return matrix

    def _panels(self, weight: Tensor, outputs: int) -> int:
        packed = self._allocate(outputs * weight.shape[1], weight.dtype).view(outputs, -1)
        # A slice at a time, which spares a second copy of a large matrix.
        for source, target in zip(weight.split(_SLICE_ROWS), packed.split(_SLICE_ROWS), strict=True):
            rows = pad(source, (0, 0, 0, len(target) - len(source))) if len(target) > len(source) else source
            halves = rows.reshape(-1, 2, self._lanes, weight.shape[1])
            if weight.dtype == torch.uint8:
                # A byte held two depths of one output, and comes to hold one depth of two outputs.
                low, high = halves.unbind(1)
                panels = torch.stack([low >> 4 | high & 0xF0, low & 0x0F | high << 4], 1).permute(0, 3, 1, 2)
            else:
                panels = halves.permute((0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2))
            target.view(panels.shape).copy_(panels)
        return packed.data_ptr()

    def _allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if self._used + size > len(self._chunks[-1]):
            self._chunks.append(huge_pages(max(size, _CHUNK_BYTES)))
            self._used = 0
        start = self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._chunks[-1][start : start + size].view(dtype)
