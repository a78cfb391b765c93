"""Fuses a stock model's decoder layers by their ModelSpec. What no kernel covers stays as it is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor

from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.models.spec import Attention, Experts, FeedForward, Layer, Mixer, Mlp, ModelSpec, Norm
from tokenwire_server.runners.torch.attention import Pass
from tokenwire_server.runners.torch.kernels.residual import Residual
from tokenwire_server.runners.torch.patches.operations import FusedAttention, FusedMlp, read_norm
from tokenwire_server.runners.torch.patches.patch import override
from tokenwire_server.runners.torch.patches.products import ProductTests


class FusedLayer:
    """Calls a layer's own sublayers, with one kernel after each.

    The last of those also computes the next layer's first norm, which is handed on in the `Pass`.
    """

    def __init__(self, model: Any, layer: Layer, next_norm: Norm | None) -> None:
        first, *later = (sublayer.input_norm for sublayer in layer.sublayers)
        self._first_norm: Callable[[Tensor], Tensor] = (
            model.get_submodule(first.path) if first else lambda hidden: hidden
        )
        self._operations = [
            (model.get_submodule(_module_path(sublayer.operation)), isinstance(sublayer.operation, Mixer))
            for sublayer in layer.sublayers
        ]
        self.residuals = [
            Residual(read_norm(model, sublayer.output_norm), sublayer.scale, read_norm(model, norm))
            for sublayer, norm in zip(layer.sublayers, [*later, next_norm], strict=True)
        ]

    def __call__(self, hidden_states: Tensor, *, tokenwire: Pass, **context: Any) -> Tensor:
        hidden, handed = hidden_states, tokenwire.normed
        normed = handed[1] if handed and handed[0] is hidden else self._first_norm(hidden)
        for (module, is_mixer), residual in zip(self._operations, self.residuals, strict=True):
            output = module(normed, tokenwire=tokenwire, **context) if is_mixer else module(normed)
            hidden, normed = residual(hidden, output[0] if isinstance(output, tuple) else output)
        tokenwire.normed = hidden, normed
        return hidden


def install(model: Any, spec: ModelSpec, hooks: AdapterHooks, undo: ExitStack) -> None:
    tests: dict[Any, Callable[..., None]] = {}  # one for each kernel that will be compiled
    product_tests = ProductTests("joined product", model.dtype)
    for part, fused in _fused_operations(model, spec, hooks):
        override(undo, model.get_submodule(_module_path(part)), "forward", fused)
        tests[fused.kind] = fused.self_test
        fused.projections.self_test(product_tests)

    paths = [_layer_path(layer) for layer in spec.layers]
    next_norms = [layer.sublayers[0].input_norm for layer in spec.layers[1:]]
    for layer, path, next_norm in zip(spec.layers, paths, [*next_norms, None], strict=True):
        if path:
            override(undo, model.get_submodule(path), "forward", whole := FusedLayer(model, layer, next_norm))
            for residual in whole.residuals:
                kind = bool(residual.branch_norm), bool(residual.next_norm)
                tests[kind] = partial(residual.self_test, spec.embedding.width)
    for test in tests.values():
        test(model.dtype, model.device)


def _fused_operations(
    model: Any, spec: ModelSpec, hooks: AdapterHooks
) -> Iterator[tuple[Attention | Mlp, FusedAttention | FusedMlp]]:
    for attention in filter(FusedAttention.covers, spec.all(Attention)):
        yield attention, FusedAttention(model, hooks, attention)
    for mlp in filter(FusedMlp.covers, spec.all(Mlp)):
        yield mlp, FusedMlp(model, hooks, mlp)


def _module_path(operation: Mixer | FeedForward) -> str:
    """The path of the innermost module that holds all of the operation."""
    if isinstance(operation, Experts):
        mlps = filter(None, (operation.routed, operation.shared))
        return _parent_of([operation.router.logits.path, *(mlp.down.path for mlp in mlps)])
    return _parent_of([operation.down.path if isinstance(operation, Mlp) else operation.output.path])


def _parent_of(paths: Sequence[str]) -> str:
    levels = zip(*(path.split(".")[:-1] for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _layer_path(layer: Layer) -> str | None:
    """None unless each sublayer is a module of the layer, and the layer does nothing but add them up."""
    parents = {_parent_of([_module_path(sublayer.operation)]) for sublayer in layer.sublayers}
    return parents.pop() if len(parents) == 1 and not layer.scale else None
