"""Applies adapters to a transformers model, differently for each thread.

peft's own `adapter_names` keeps its choice in the model, so threads overwrite each other's.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from tokenwire_server.hf.lora.experts import run_experts, stack_shapes
from tokenwire_server.hf.lora.routers import RouterLogits, router_shape
from tokenwire_server.hf.quantized.bnb_layers import dense_weight, linear_shape
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates


class Adapt(Protocol):
    def __call__(
        self,
        outputs: Mapping[str, Tensor],
        inputs: Tensor,
        is_head: bool = False,
        experts: Tensor | None = None,
    ) -> None:
        """As ForwardContext.adapt."""


def adaptable_layers(model: Any) -> dict[str, BaseLayer]:
    """The linear layers, routers and stacks of experts that can take a low-rank update, by path."""
    layers = {}
    for path, module in model.named_modules():
        # An expert with modules of its own sees only the rows routed to it, and nothing tells which.
        if ".experts." in path.replace(".base_layer", ""):
            continue
        if shape := linear_shape(module):
            layers[path] = BaseLayer(shape, module.bias, partial(dense_weight, module))
        elif shape := router_shape(module):
            layers[path] = BaseLayer(shape)
        for name, (count, outputs, inputs) in stack_shapes(module).items():
            layers[f"{path}.{name}"] = BaseLayer((outputs, inputs), experts=count)
    return layers


class _Choice(threading.local):
    """What a thread applies, and to which paths."""

    adapt: Adapt
    paths: Collection[str] = ()


class AdapterHooks:
    """Hooks that add the current thread's LoRA to the outputs of linear layers, routers and experts."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._hooked: set[str] = set()
        self._active = _Choice()

    def layers(self) -> dict[str, BaseLayer]:
        return adaptable_layers(self._model)

    def prepare(self, updates: Updates) -> Updates:
        """Move each update to its layer's device. A layer that no adapter touches gets no hook."""
        placed = {}
        for path, update in updates.items():
            name = path if update.is_stacked else f"{path}.weight"
            placed[path] = update.to(self._model.get_parameter(name).device)
            self._hook(path, update.is_stacked)
        return placed

    def hook_all(self) -> None:
        for path, layer in self.layers().items():
            self._hook(path, bool(layer.experts))

    @contextmanager
    def applied(self, adapt: Adapt, paths: Collection[str]) -> Iterator[None]:
        """Have the hooks at those paths call `adapt`, in this thread only."""
        self._active.adapt, self._active.paths = adapt, paths
        try:
            yield
        finally:
            del self._active.adapt, self._active.paths

    def applied_throughout(self, updates: Updates | None) -> AbstractContextManager[None]:
        chosen = updates or {}

        def adapt(
            outputs: Mapping[str, Tensor],
            inputs: Tensor,
            is_head: bool = False,
            experts: Tensor | None = None,
        ) -> None:
            for path, output in outputs.items():
                chosen[path].apply(inputs, output, experts)

        return self.applied(adapt, chosen)

    def _hook(self, path: str, is_stack: bool) -> None:
        path = path.rpartition(".")[0] if is_stack else path
        if path in self._hooked:
            return
        self._hooked.add(path)
        module = self._model.get_submodule(path)
        if linear_shape(module):
            is_head = module is self._model.get_output_embeddings()
            module.register_forward_hook(partial(self._after_linear, path, is_head))
        elif stacks := stack_shapes(module):
            paths = {name: f"{path}.{name}" for name in stacks}
            module.forward = partial(self._run_experts, paths, module, module.forward)
        else:
            module.forward = partial(self._run_router, path, module.forward)

    def _after_linear(self, path: str, is_head: bool, _: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        if path in self._active.paths:
            self._active.adapt({path: output}, inputs[0], is_head)

    def _run_router(self, path: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if path not in self._active.paths:
            return forward(*args, **kwargs)
        with RouterLogits(lambda inputs, output: self._active.adapt({path: output}, inputs)):
            return forward(*args, **kwargs)

    def _run_experts(
        self, paths: dict[str, str], module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not any(path in self._active.paths for path in paths.values()):
            return forward(*args, **kwargs)

        def adapt(name: str, inputs: Tensor, output: Tensor, experts: Tensor) -> None:
            if paths[name] in self._active.paths:
                self._active.adapt({paths[name]: output}, inputs, experts=experts)

        return run_experts(module, adapt, *args, **kwargs)
