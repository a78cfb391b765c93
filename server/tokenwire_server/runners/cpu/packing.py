"""Copies tensors into the layout and the memory that the kernels read."""

import ctypes
import mmap
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenwire_server.models.weights.bnb import Quantized
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.models.weights.int4 import ZERO_STEPS, Int4
from tokenwire_server.models.weights.mxfp4 import BLOCK, Mxfp4
from tokenwire_server.runners.cpu import abi

_CHUNK_BYTES = 64 * 2**20
_ALIGNMENT = 64
_NIBBLE_PAIRS = (torch.uint8, torch.float4_e2m1fn_x2, torch.bits4x2)


def huge_pages(size: int) -> Tensor:
    """Zeroed bytes that take no memory until they are written. Small pages would thrash the TLB."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # not every kernel has them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Packer:
    """Owns the memory behind every address that it returns."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._chunks = [huge_pages(_CHUNK_BYTES)]
        self._used = 0  # of the last chunk
        self.total_bytes = 0

    def floats(self, values: Tensor, size: int | None = None) -> int:
        """The address of a float32 copy, padded with zeros to `size`."""
        copy = self._allocate(4 * (size or values.numel())).view(torch.float32)
        copy[: values.numel()] = values.flatten()
        return copy.data_ptr()

    def matrix(self, weight: Tensor) -> abi.Matrix:
        """Pack [outputs, depth] weights as csrc/linear/panel.h describes."""
        step = 4 * self._library.tokenwire_lanes()
        matrix = abi.Matrix(
            outputs=-(-len(weight) // step) * step,
            depth=weight.shape[1] * (2 if weight.dtype in _NIBBLE_PAIRS else 1),
            format=abi.FORMATS[weight.dtype],
        )
        matrix.weights = self._allocate(self._library.tokenwire_packed_bytes(matrix)).data_ptr()
        rows = weight.contiguous()
        abi.check_ran(
            self._library.tokenwire_pack(matrix, rows.data_ptr(), len(rows), torch.get_num_threads())
        )
        return matrix

    def by_vectors(self, weight: Tensor) -> int:
        """The address of [outputs, depth] weights as float32 [vectors of outputs, depth, lanes]."""
        lanes = self._library.tokenwire_lanes()
        return self.floats(pad(weight, (0, 0, 0, -len(weight) % lanes)).unflatten(0, (-1, lanes)).mT)

    def quantized(self, parts: Quantized, in_float32: bool) -> abi.Matrix:
        matrix = self.matrix(parts.codes)
        block = self._add_scales(matrix, parts.scales)
        matrix.integer_products = not in_float32 and block >= abi.DEPTH_STEP
        if parts.values is not None:
            matrix.tables = self._allocate(self._library.tokenwire_table_bytes()).data_ptr()
            self._library.tokenwire_fill_tables(matrix.tables, self.floats(parts.values))
        return matrix

    def mxfp4(self, parts: Mxfp4, in_float32: bool) -> abi.Matrix:
        """Its scales stay one byte each: four take the place of a float32 scale."""
        matrix = self.matrix(parts.codes.view(torch.float4_e2m1fn_x2))
        words = pad(parts.scales, (0, -parts.scales.shape[1] % 4)).view(torch.float32)
        matrix.scales = self.matrix(words).weights
        matrix.block_shift = (4 * BLOCK - 1).bit_length()
        matrix.integer_products = not in_float32
        return matrix

    def int4(self, parts: Int4, in_float32: bool) -> abi.Matrix:
        """A block's zero takes the low byte of its scale, which no 16-bit scale uses."""
        matrix = self.matrix(parts.codes.contiguous().view(torch.bits4x2))
        words = (parts.scales.float().view(torch.int32) + 128) & -256 | (parts.zeros * ZERO_STEPS).int()
        block = self._add_scales(matrix, words.view(torch.float32))
        matrix.integer_products = not in_float32 and block >= abi.INT8_BLOCK
        if parts.order is not None:
            matrix.order = self._allocate(4 * matrix.depth).view(torch.int32).copy_(parts.order).data_ptr()
        return matrix

    def fp8(self, parts: Fp8, in_bfloat16: bool) -> abi.Matrix:
        matrix = self.matrix(parts.codes.view(torch.float8_e4m3fn))
        self._add_scales(matrix, parts.scales, parts.block)
        matrix.bfloat16_products = in_bfloat16 and parts.block >= abi.DEPTH_STEP
        return matrix

    def _add_scales(self, matrix: abi.Matrix, scales: Tensor, block: int = 0) -> int:
        """Give a matrix its [outputs, blocks] scales. Returns `block`, which by default cuts a row evenly."""
        depth = -(-matrix.depth // abi.DEPTH_STEP) * abi.DEPTH_STEP  # as it is stored
        blocks = scales.shape[1]
        block = block or (matrix.depth // blocks if blocks > 1 else depth)
        matrix.scales = self.matrix(pad(scales, (0, -(-depth // block) - blocks))).weights
        matrix.block_shift = (block - 1).bit_length()
        return block

    def _allocate(self, size: int) -> Tensor:
        if self._used + size > len(self._chunks[-1]):
            self._chunks.append(huge_pages(max(size, _CHUNK_BYTES)))
            self._used = 0
        start = self._used
        self.total_bytes += size
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        return self._chunks[-1][start : start + size]
