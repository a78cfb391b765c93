"""Removes the device code that an H100 cannot run from a shared library.

Host code points at the start of each fatbin, so a fatbin shrinks in place, and zeros follow it.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

ARCHITECTURE = 90
_MAGIC = 0xBA55ED50
_FATBIN = struct.Struct("<IHHQ")  # magic, version, the header's size, the images' size
_IMAGE = struct.Struct("<H2xIQ12xI")  # kind, the header's size, the code's size, architecture
_SECTION = struct.Struct("<I20xQQ24x")  # name, offset, size
_PTX, _CUBIN = 1, 2


@dataclass(frozen=True)
class _Image:
    kind: int
    architecture: int
    data: bytes  # with its header


@dataclass(frozen=True)
class _Fatbin:
    start: int
    end: int
    images: list[_Image]


def trim(library: bytes) -> bytes:
    fatbins = list(_fatbins(library))
    foreign = [i for fatbin in fatbins for i in fatbin.images if not _runnable([i])]
    trimmed = bytearray(library)
    for fatbin in fatbins:
        # A fatbin with nothing to run stays well formed, so that the driver answers as it did before.
        kept = _runnable(fatbin.images) or [min(foreign, key=lambda image: len(image.data))]
        data = b"".join(image.data for image in kept)
        header = _FATBIN.pack(*_FATBIN.unpack_from(library, fatbin.start)[:3], len(data))
        trimmed[fatbin.start : fatbin.end] = (header + data).ljust(fatbin.end - fatbin.start, b"\0")
    return bytes(trimmed)


def _runnable(images: list[_Image]) -> list[_Image]:
    """The driver takes machine code for its own architecture, or else compiles PTX that is no newer."""
    cubins = [image for image in images if image.kind == _CUBIN and image.architecture == ARCHITECTURE]
    return cubins or [image for image in images if image.kind == _PTX and image.architecture <= ARCHITECTURE]


def _fatbins(library: bytes) -> Iterator[_Fatbin]:
    start, section_end = _section(library, b".nv_fatbin")
    while start < section_end:
        magic, _, header_size, size = _FATBIN.unpack_from(library, start)
        if magic != _MAGIC or header_size != _FATBIN.size:
            raise ValueError(f"no fatbin starts at byte {start}")
        images, position, end = [], start + header_size, start + header_size + size
        while position < end:
            kind, header_size, size, architecture = _IMAGE.unpack_from(library, position)
            images.append(_Image(kind, architecture, library[position : position + header_size + size]))
            position += header_size + size
        yield _Fatbin(start, end, images)
        start = end


def _section(library: bytes, name: bytes) -> tuple[int, int]:
    """Where a section of a 64-bit ELF file starts and ends."""
    table, count, names_index = struct.unpack_from("<Q12xHH", library, 0x28)
    sections = [_SECTION.unpack_from(library, table + index * _SECTION.size) for index in range(count)]
    for name_offset, offset, size in sections:
        if library.startswith(name + b"\0", sections[names_index][1] + name_offset):
            return offset, offset + size
    raise ValueError(f"the library has no section {name.decode()}")
