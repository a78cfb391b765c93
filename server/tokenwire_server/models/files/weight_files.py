"""A model's weight files: which they are, whether they have changed, and digests of their tensors."""

import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
import xxhash

from tokenwire_server.api.errors import LoadError
from tokenwire_server.models.files import formats
from tokenwire_server.models.files.source import ADAPTER_WEIGHT_FILES, WEIGHT_FILES, Source
from tokenwire_server.models.weights.safetensors import changed_error, saved_tensors

_CHUNK_BYTES = 2**20  # stays in the CPU's cache between the read and the hash
_READERS = 8  # a network disk is slow with fewer
# Result files of version 1 store a digest of these samples, so they cannot change.
_SAMPLE_BYTES, _ROW_SAMPLE_BYTES = 1024, 32
_SAMPLES_PER_TENSOR, _SAMPLES_PER_PICKLE = 16, 16_384
_EMBEDDING = re.compile(r"embed|\bwte\b|\bshared\.weight")


def weight_files(source: Source) -> list[Path]:
    first = _first_file(source)
    if first is None:
        return []
    return [first.parent / name for name in _shards(first)] or [first]


def download_weights(source: Source) -> None:
    """Fetch a hub model's weights. transformers would report a failed download as a file that is absent."""
    if not source.hub:
        return
    if not (first := _first_file(source)):
        where = " in the local cache" if source.cache_only else ""
        raise LoadError(
            f"{source.location!r} has no {WEIGHT_FILES[0]}{where}{formats.hint_from_name(source.location)}"
        )
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(source.file, _shards(first)))


def download_shards(source: Source, prefix: str) -> None:
    """Fetch only those of a hub model's shards that have a tensor whose name starts with `prefix`."""
    index = source.json("model.safetensors.index.json") if source.hub else {}
    for shard in {file for name, file in index.get("weight_map", {}).items() if name.startswith(prefix)}:
        source.file(shard)


def _first_file(source: Source) -> Path | None:
    own_name = source.json("config.json").get("transformers_weights")
    return source.file(own_name) if own_name else source.file(*WEIGHT_FILES)


def _shards(index: Path) -> set[str]:
    return set(json.loads(index.read_bytes())["weight_map"].values()) if index.suffix == ".json" else set()


def module_weights(source: Source, folder: str) -> tuple[str, bytes] | None:
    """The name and the bytes of a sentence-transformers module's weights file, which is read only once."""
    for name in (f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin"):
        if (data := source.read_spare(name)) is not None:
            return name, data
    return None


def parse_tensors(name: str, data: bytes) -> dict[str, torch.Tensor]:
    """The tensors in a file's bytes. Given its path, safetensors would map it and risk SIGBUS."""
    if name.endswith(".safetensors"):
        return safetensors.torch.load(data)
    return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))


@dataclass(frozen=True)
class FileStamps:
    """The size and time of each file that transformers and peft read for themselves, taken before they do."""

    stamps: Mapping[Path, tuple[int, int] | None]

    @classmethod
    def of(cls, weights: Source, adapter: Source | None = None) -> Self:
        paths: list[Path] = []
        if weights.folder:  # the hub's cache never rewrites a file
            paths += [weights.folder / "config.json", *weight_files(weights)]
        if adapter and adapter.folder:
            paths += [adapter.folder / name for name in ADAPTER_WEIGHT_FILES]
        return cls({path: _stamp(path) for path in paths})

    def check_unchanged(self) -> None:
        """Call it once the weights are in memory, which may else be other than those that were hashed."""
        for path, stamp in self.stamps.items():
            if _stamp(path) != stamp:
                raise changed_error(path)


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


@dataclass(frozen=True)
class _Extent:
    """Where a tensor lies in a file, or a whole pickle."""

    label: str
    path: Path
    start: int
    end: int
    samples: int
    sample_bytes: int = _SAMPLE_BYTES

    def digests(self) -> tuple[str, str]:
        """A digest of samples, and one of every byte. XXH3, because SHA-256 is slower than a disk."""
        sampled, whole = hashlib.sha256(), xxhash.xxh3_128()
        stride = max((self.end - self.start) // max(self.samples, 1), self.sample_bytes)
        step = stride * (_CHUNK_BYTES // stride) or stride  # so that no sample spans two chunks
        with self.path.open("rb", buffering=0) as file:
            for first in range(self.start, self.end, step):
                last = min(first + step, self.end)
                for offset in range(first, last, _CHUNK_BYTES):
                    chunk = os.pread(file.fileno(), min(_CHUNK_BYTES, last - offset), offset)
                    whole.update(chunk)
                    if offset == first:
                        starts = range(0, len(chunk), stride)
                        sampled.update(b"".join(chunk[at : at + self.sample_bytes] for at in starts))
        return self.label + sampled.hexdigest(), self.label + whole.hexdigest()


def tensor_digests(paths: Iterable[Path]) -> tuple[list[str], list[str]]:
    """Each tensor's sampled and whole digests. They are sorted, so that sharding does not matter."""
    extents = [extent for path in paths for extent in _extents(path)]
    with ThreadPoolExecutor(_READERS) as pool:
        pairs = list(pool.map(_Extent.digests, extents))
    return sorted(sampled for sampled, _ in pairs), sorted(whole for _, whole in pairs)


def _extents(path: Path) -> Iterator[_Extent]:
    if path.suffix != ".safetensors":
        yield _Extent("", path, 0, path.stat().st_size, _SAMPLES_PER_PICKLE)
        return
    for tensor in saved_tensors([path]):  # in the file's order, so that a cold disk reads ahead
        label = f"{tensor.name} {tensor.type_name} {list(tensor.shape)} "
        if len(tensor.shape) == 2 and _EMBEDDING.search(tensor.name):
            yield _Extent(label, path, tensor.start, tensor.end, tensor.shape[0], _ROW_SAMPLE_BYTES)
        else:
            yield _Extent(label, path, tensor.start, tensor.end, _SAMPLES_PER_TENSOR)
