"""What --quantize int4 knows of a model: how large each layer's inputs are, and which layers stay 8-bit."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from tokenwire_server.models.spec import Attention, Layer, Linear, Mlp, ModelSpec

# Written for this project: prose, chat, code, JSON, mathematics and several languages.
TEXT = Path(__file__).with_name("calibration.txt")
_SEQUENCES, _SEQUENCE_TOKENS = 8, 256
_VERSION = 1  # of the cached importance: raise it when its measurement changes
_EIGHT_BIT_SHARE = 0.08  # of the layers' weights, which makes those 4.8% larger


@dataclass(frozen=True)
class Calibration:
    """An empty one weighs all inputs alike, and keeps no layer in 8 bits."""

    # By path, the sum of each input's squares on the text: [inputs], or [experts, inputs] for a stack.
    importance: Mapping[str, Tensor] = field(default_factory=dict)
    eight_bit: frozenset[str] = frozenset()

    def kind_at(self, path: str, kind: str) -> str:
        """The format of one layer under `--quantize kind`."""
        return "int8" if path in self.eight_bit else kind

    def importance_at(self, path: str, expert: int | None = None) -> Tensor | None:
        found = self.importance.get(path)
        return found if found is None or expert is None else found[expert]


NO_CALIBRATION = Calibration()


def sequences(tokenizer: Any, spec: ModelSpec) -> list[list[int]]:
    """The text in parts. Each starts as a prompt does, since a first token has the largest activations."""
    text = TEXT.read_text(encoding="utf-8")
    size = -(-len(text) // _SEQUENCES)
    parts = (tokenizer.encode(text[at : at + size], verbose=False) for at in range(0, len(text), size))
    known = ([token for token in part if token < spec.vocabulary_rows] for part in parts)
    return [part[:_SEQUENCE_TOKENS] for part in known if part]


def cache_key(weights_fingerprint: str, spec: ModelSpec, texts: list[list[int]]) -> str:
    parts = (_VERSION, weights_fingerprint, replace(spec, head=None), texts)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def sensitive_layers(spec: ModelSpec) -> frozenset[str]:
    """The paths of the layers that stay 8-bit: the most sensitive ones that fit in their share."""
    sizes = {
        path: sum(part.inputs * part.outputs * (part.experts or 1) for part in parts)
        for path, parts in replace(spec, head=None).linears_by_path().items()
    }
    room, chosen = _EIGHT_BIT_SHARE * sum(sizes.values()), set()
    for part in _by_sensitivity(spec):
        if isinstance(part, Linear) and part.path not in chosen and sizes[part.path] <= room:
            room -= sizes[part.path]
            chosen.add(part.path)
    return frozenset(chosen)


def _by_sensitivity(spec: ModelSpec) -> Iterator[object]:
    """In falling order of the KL divergence that a weight's rounding adds, as measured on SmolLM2-135M."""
    first, last = _mlps(spec.layers[0]), _mlps(spec.layers[-1])
    yield from (mlp.down for mlp in last)
    yield from (mlp.up for mlp in last)
    yield from (mlp.down for mlp in first)
    stored = [attention.kv for attention in reversed(spec.all(Attention))]
    yield from (kv.value for kv in stored)
    yield from (kv.key for kv in stored)


def _mlps(layer: Layer) -> list[Mlp]:
    return [each.operation for each in layer.sublayers if isinstance(each.operation, Mlp)]
