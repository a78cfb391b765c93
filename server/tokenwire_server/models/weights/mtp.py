"""Reads a multi-token head's tensors, which transformers skips."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.families.mtp import HeadSpec
from tokenwire_server.models.families.validation import shapes_of
from tokenwire_server.models.files.source import Source
from tokenwire_server.models.spec import Vector
from tokenwire_server.models.weights import Entry, Weights, dense, fp8
from tokenwire_server.models.weights.reader import Outline, read_weights
from tokenwire_server.models.weights.safetensors import SavedTensor


def head_tensors(head: HeadSpec, tensors: Iterable[SavedTensor]) -> list[SavedTensor]:
    """The head's own tensors, without any prefix that a class has put before their names."""
    starts = ((tensor, f".{tensor.name}".find(f".{head.prefix}")) for tensor in tensors)
    return [replace(tensor, name=tensor.name[start:]) for tensor, start in starts if start >= 0]


def read_head(
    head: HeadSpec, tensors: list[SavedTensor], dtype: torch.dtype, device: torch.device
) -> Weights:
    """Raises UnsupportedError if a tensor is missing or of another shape."""
    spec, joined, saved = head.spec, head.spec.hidden_input, {tensor.name for tensor in tensors}
    assert joined
    halves, width = (joined.token.path, joined.hidden.path), spec.embedding.width
    vectors, linears = {vector.path for vector in spec.all(Vector)}, spec.linears_by_path()
    own, shared = dict[str, Entry](), dict[str, Entry]()
    for path, shape in (shapes_of(spec) | {joined.path: (width, 2 * width)}).items():
        is_stack = len(shape) == 3
        name = path if is_stack or path in vectors else f"{path}.weight"
        is_linear = (path in linears or path == joined.path) and not is_stack
        entry = Entry(shape, torch.float32 if path in vectors else dtype, _unreadable, "", is_linear)
        if not path.startswith(head.prefix):
            shared[name] = entry
        elif path not in halves:
            own[name] = entry
            if f"{path}.bias" in saved:
                own[f"{path}.bias"] = Entry(shape[:1], dtype, _unreadable)
    # Tensors may be left over: GLM's head has copies of the embedding and the LM head.
    wanted, decoder = Weights(own, dtype, frozenset()), head.prefix.partition(".")[0]
    # The release may be FP8 where the served model is not, or the other way round.
    quantization = Source(str(tensors[0].path.parent)).json("config.json").get("quantization_config") or {}
    kind = fp8.KIND if fp8.scheme_of(quantization) else ""
    outline = Outline(wanted, decoder, "", lambda _: True, kind, quantization, dtype)
    weights = read_weights(tensors, outline, device)
    entries = {**weights.entries, **shared}
    whole = entries.pop(f"{joined.path}.weight")
    for index, path in enumerate(halves):
        entries[path] = Entry((width, width), dtype, partial(_half, whole, index), "", True)
    return replace(weights, entries=entries)


def _half(whole: Entry, index: int) -> Tensor:
    return dense(whole.read(), whole.dtype).chunk(2, dim=1)[index].contiguous()


def _unreadable() -> NoReturn:
    raise UnsupportedError("a head shares this tensor with the served model")
