"""Fingerprints of saved weights, by which a caller tells one version of a model from the next.

They come from the files' contents and from --quantize, so replicas agree whatever their paths, devices and
runners. A model is sampled, since hashing all of a large one would hold up the start. An adapter is hashed
whole.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tokenwire_server.models.adapters.files import AdapterFiles
from tokenwire_server.models.source import WEIGHT_FILES, Source

# Result files store fingerprints. A change to what is hashed would make them refuse to resume.
_SAMPLE_BYTES = 1024
_SAMPLES_PER_TENSOR = 16
_SAMPLES_PER_PICKLE = 16_384
# Training of new tokens changes only their rows, so every row of an embedding table is sampled.
_EMBEDDING = re.compile(r"embed|\bwte\b|\bshared\.weight")
_ROW_SAMPLE_BYTES = 32
# The rest of an adapter's config holds paths, and lists in no fixed order.
_SCALE_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora")
_DIGITS = 32


def model_fingerprint(source: Source, quantize: str = "auto") -> str:
    """The fingerprint of a model that has been loaded. Empty if its own code keeps the weights elsewhere."""
    parts: list[str] = []
    for path in _weight_files(source):
        with path.open("rb") as file:
            parts += _tensor_digests(file) if path.suffix == ".safetensors" else [_pickle_digest(file)]
    if not parts:
        return ""
    saved = _combined(*sorted(parts))  # sorted, so that sharding does not matter
    return saved if quantize == "auto" else _combined(saved, quantize)


def adapted_fingerprint(base: str, adapter: AdapterFiles) -> str:
    """The fingerprint of an adapter together with its base, since its answers depend on both."""
    with adapter.weights.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    scale = json.dumps([adapter.settings.get(name) or None for name in _SCALE_SETTINGS], sort_keys=True)
    return _combined(base, digest, scale)


def _weight_files(source: Source) -> list[Path]:
    own_name = source.json("config.json").get("transformers_weights")
    first = source.file(own_name) if own_name else source.file(*WEIGHT_FILES)
    if first is None:
        return []
    if first.suffix != ".json":
        return [first]
    return [first.parent / name for name in {*json.loads(first.read_bytes())["weight_map"].values()}]


def _tensor_digests(file: BinaryIO) -> Iterator[str]:
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    data_start = file.tell()
    # In the file's order, so that a cold disk reads ahead.
    for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, end = (data_start + offset for offset in tensor["data_offsets"])
        shape = tensor["shape"]
        if len(shape) == 2 and _EMBEDDING.search(name):
            digest = _sampled(file, start, end, shape[0], _ROW_SAMPLE_BYTES)
        else:
            digest = _sampled(file, start, end, _SAMPLES_PER_TENSOR, _SAMPLE_BYTES)
        yield f"{name} {tensor['dtype']} {shape} {digest}"


def _pickle_digest(file: BinaryIO) -> str:
    return _sampled(file, 0, os.fstat(file.fileno()).st_size, _SAMPLES_PER_PICKLE, _SAMPLE_BYTES)


def _sampled(file: BinaryIO, start: int, end: int, samples: int, sample_bytes: int) -> str:
    """A digest of the start of each of `samples` equal parts of a range. A short range is read whole."""
    digest = hashlib.sha256()
    stride = max((end - start) // max(samples, 1), sample_bytes)
    for offset in range(start, end, stride):
        digest.update(os.pread(file.fileno(), min(sample_bytes, end - offset), offset))
    return digest.hexdigest()


def _combined(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:_DIGITS]
