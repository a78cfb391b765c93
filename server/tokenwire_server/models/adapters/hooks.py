"""Applies adapters to a torch model, differently for each thread.

peft's own `adapter_names` keeps its choice in the model, so threads overwrite each other's.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from tokenwire_server.models.adapters.low_rank import BaseLayer, Updates
from tokenwire_server.models.quantization import dense_weight, linear_shape

# Takes a linear layer's path, whether it is the head, its input, and its output, which it may change.
Adapt = Callable[[str, bool, Tensor, Tensor], None]


def adaptable_layers(model: Any) -> dict[str, BaseLayer]:
    """The linear layers that can take a low-rank update, by path."""
    return {
        path: BaseLayer(shape, module.bias, partial(dense_weight, module))
        for path, module in model.named_modules()
        # An expert sees only the rows routed to it, so a LoRA segment of the batch means nothing there.
        if (shape := linear_shape(module)) and ".experts." not in path
    }


class AdapterHooks:
    """Forward hooks that add the current thread's LoRA to the outputs of linear layers."""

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
            placed[path] = update.to(module.weight.device)
            if path not in self._hooked:
                self._hooked.add(path)
                is_head = module is self._model.get_output_embeddings()
                module.register_forward_hook(partial(self._apply, path, is_head))
        return placed

    @contextmanager
    def applied(self, adapt: Adapt) -> Iterator[None]:
        """Have the hooks call `adapt`, in this thread only."""
        self._active.adapt = adapt
        try:
            yield
        finally:
            del self._active.adapt

    def applied_throughout(self, updates: Updates | None) -> AbstractContextManager[None]:
        def adapt(path: str, _: bool, inputs: Tensor, output: Tensor) -> None:
            if updates and path in updates:
                updates[path].apply(inputs, output)

        return self.applied(adapt)

    def _apply(self, path: str, is_head: bool, module: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        if adapt := getattr(self._active, "adapt", None):
            adapt(path, is_head, inputs[0], output)
