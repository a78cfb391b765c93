"""The tensors in safetensors files, read with plain reads.

The safetensors library maps a file, and a mapped file that is cut while it is read kills the process.
"""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokenwire_server.api.errors import LoadError
from tokenwire_server.models.weights.cuts import Cut

_DTYPES = {
    **{"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    "F8_E4M3": torch.float8_e4m3fn,
}
_LARGEST_HEADER = 100_000_000  # the format's own limit, in bytes


@dataclass(frozen=True)
class SavedTensor:
    """Where a tensor lies in a file."""

    name: str
    type_name: str
    shape: tuple[int, ...]
    path: Path
    start: int
    end: int

    @property
    def dtype(self) -> torch.dtype | None:
        """None for a type that no format of ours has."""
        return _DTYPES.get(self.type_name)

    def read(self) -> Tensor:
        return self._read([range(self.end - self.start)], self.shape)

    def read_part(self, cut: Cut) -> Tensor:
        """Reads no other bytes."""
        length, *inner = self.shape[cut.axis :]
        step, runs = math.prod(inner) * _DTYPES[self.type_name].itemsize, cut.runs()
        starts = range(0, math.prod(self.shape[: cut.axis]) * length, length)
        spans = (range((at + run.start) * step, (at + run.stop) * step) for at in starts for run in runs)
        return self._read(spans, cut.of_shape(self.shape))

    def _read(self, spans: Iterable[range], shape: tuple[int, ...]) -> Tensor:
        dtype = _DTYPES[self.type_name]
        if math.prod(self.shape) * dtype.itemsize != self.end - self.start:
            raise LoadError(f"{self.name} in {self.path} has too many or too few bytes for its shape")
        # numpy asks for huge pages, which halves the time of a read.
        data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
        rest = data.data
        with self.path.open("rb", buffering=0) as file:
            for span in spans:
                while span:  # one call reads at most 2 GiB
                    if not (count := os.preadv(file.fileno(), [rest[: len(span)]], self.start + span.start)):
                        raise changed_error(self.path)
                    rest, span = rest[count:], span[count:]
        return torch.from_numpy(data).view(dtype).view(shape)


def saved_tensors(paths: Iterable[Path]) -> list[SavedTensor]:
    """In the order in which they lie in the files. Raises ValueError for a damaged file."""
    found = []
    for path in paths:
        with path.open("rb") as file:
            if (size := int.from_bytes(file.read(8), "little")) > _LARGEST_HEADER:
                raise ValueError(f"{path} is not a safetensors file")
            header, file_size = json.loads(file.read(size)), os.fstat(file.fileno()).st_size
        header.pop("__metadata__", None)
        end = 8 + size
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, next_end = (8 + size + offset for offset in entry["data_offsets"])
            if start != end:
                raise ValueError(f"{path} has a gap or an overlap before {name}")
            found.append(
                SavedTensor(name, entry["dtype"], tuple(entry["shape"]), path, start, end := next_end)
            )
        if end != file_size:
            raise ValueError(f"{path} has {file_size} bytes, and its header describes {end}")
    return found


def changed_error(path: Path) -> LoadError:
    return LoadError(f"{path} changed while it was being loaded; try again once it is saved")
