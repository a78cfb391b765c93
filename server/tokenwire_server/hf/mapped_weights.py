"""Moves weights out of the files that transformers maps them from.

A mapped tensor changes when its file is rewritten, and reading it after the file is cut raises SIGBUS.
transformers' own `disable_mmap` holds each file twice while it loads.
"""

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenwire_server.models.weights import Weight

_CHUNK_BYTES = 16 * 2**20


def unmap_weights(model: torch.nn.Module) -> None:
    """Copy each mapped tensor into memory. Its pages go as they are copied, so the peak hardly rises."""
    by_storage: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
    for tensor in _tensors_in(model, set()):
        if tensor.device.type == "cpu" and tensor.layout == torch.strided and tensor.data_ptr():
            storage = tensor.untyped_storage()
            if not storage.resizable():  # only memory that torch has allocated is resizable
                by_storage[storage.data_ptr(), storage.nbytes()].append(tensor)
    files = _mapped_files()
    for (address, _), tensors in by_storage.items():
        copy = _copied(tensors[0].untyped_storage(), in_file=any(address in file for file in files))
        for tensor in tensors:
            layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
            tensor.data = torch.empty(0, dtype=tensor.dtype).set_(copy, *layout)


def discard(tensor: Tensor) -> None:
    """Give a tensor's pages back and leave garbage in it. Freeing a part of a mapped file would not."""
    if not tensor.is_contiguous():
        return
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _copied(storage: torch.UntypedStorage, in_file: bool) -> torch.UntypedStorage:
    source = torch.empty(0, dtype=torch.uint8).set_(storage)
    target = torch.empty_like(source)
    for old, new in zip(source.split(_CHUNK_BYTES), target.split(_CHUNK_BYTES), strict=True):
        new.copy_(old)
        if in_file:  # other memory may have an owner that still reads it
            discard(old)
    return target.untyped_storage()


def _mapped_files() -> list[range]:
    """The addresses at which files are mapped, where the system tells."""
    with suppress(OSError):
        lines = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
        return [range(*(int(end, 16) for end in words[0].split(b"-"))) for words in lines if int(words[4])]
    return []


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Parameters and buffers, and the codes and scales that quantized ones keep beside them."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
        yield from _tensors_in(value._base, seen)  # a view's base would keep the file open
    if isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, Weight | torch.nn.Module) or type(value).__module__.startswith("bitsandbytes."):
        parts = getattr(value, "__dict__", {}).values()
    else:
        return
    for part in parts:
        yield from _tensors_in(part, seen)
