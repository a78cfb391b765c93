"""Applies adapters to a torch model, differently for each thread and for each stretch of rows.

peft's own `adapter_names` keeps its choice in the model, so threads overwrite each other's.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from tokenwire_server.model.adapters.low_rank import BaseLayer, LowRank, Updates
from tokenwire_server.model.quantization import dense_weight, linear_shape

Stretches = Sequence[tuple[slice, Updates]]


def adaptable_layers(model: Any) -> dict[str, BaseLayer]:
    return {
        path: BaseLayer(shape, module.bias, partial(dense_weight, module))
        for path, module in model.named_modules()
        # An expert sees only the rows routed to it, so a stretch of the batch means nothing there.
        if (shape := linear_shape(module)) and ".experts." not in path
    }


class AdapterHooks:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._hooked: set[str] = set()
        self._active = threading.local()

    def layers(self) -> dict[str, BaseLayer]:
        return adaptable_layers(self._model)

    def prepare(self, updates: Updates) -> Updates:
        """Move each update to its layer's device. A layer that no adapter touches gets no hook."""
        placed = {}
        for path, update in updates.items():
            module = self._model.get_submodule(path)
            device = module.weight.device
            parts = (update.down, update.up, update.gain, update.shift)
            placed[path] = LowRank(*(None if part is None else part.to(device) for part in parts))  # type: ignore[arg-type]
            if path not in self._hooked:
                self._hooked.add(path)
                is_head = module is self._model.get_output_embeddings()
                module.register_forward_hook(partial(self._apply, path, is_head))
        return placed

    @contextmanager
    def applied(self, stretches: Stretches, logit_stretches: Stretches) -> Iterator[None]:
        """For this thread only. The head sees just the rows that want logits, so it has its own."""
        self._active.stretches = (stretches, logit_stretches)
        try:
            yield
        finally:
            del self._active.stretches

    @contextmanager
    def applied_throughout(self, updates: Updates | None) -> Iterator[None]:
        stretches = [(slice(None), updates)] if updates else []
        with self.applied(stretches, stretches):
            yield

    def _apply(self, path: str, is_head: bool, module: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        for rows, updates in getattr(self._active, "stretches", ((), ()))[is_head]:
            if (update := updates.get(path)) is None:
                continue
            x = inputs[0][..., rows, :].to(update.down)
            result = output[..., rows, :] + linear(linear(x, update.down), update.up).to(output.device)
            if update.gain is not None:
                result *= update.gain.to(output.device)
            if update.shift is not None:
                result += update.shift.to(output.device)
            output[..., rows, :] = result
