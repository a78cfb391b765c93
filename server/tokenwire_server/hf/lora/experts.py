"""The forward pass of transformers' stacked experts, with a place for LoRA after each projection.

peft adds a LoRA to the whole stack on every call, which is slow and allows one adapter in a batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tokenwire_server.models.lora.low_rank import by_expert
from tokenwire_server.models.weights import FLOAT_TYPES
from tokenwire_server.runners.torch.operations import Routing


def stack_shapes(module: Any) -> dict[str, tuple[int, int, int]]:
    """The (experts, outputs, inputs) of a module's two stacks; none if `run_experts` cannot run it."""
    # transformers sets these on each module that follows its experts interface.
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", False):
        return {}
    stacks = {name: stack for name, stack in module.named_parameters(recurse=False) if stack.ndim == 3}
    # A quantizer leaves tensors of other names or types.
    if stacks.keys() != set(_names(module)) or any(s.dtype not in FLOAT_TYPES for s in stacks.values()):
        return {}
    outputs, inputs = (2, 1) if module.is_transposed else (1, 2)
    return {name: (len(stack), stack.shape[outputs], stack.shape[inputs]) for name, stack in stacks.items()}


def avoid_copying_experts(model: Any) -> None:
    """For a few rows on a GPU, transformers' `auto` copies an expert for each."""
    for module in filter(stack_shapes, model.modules()):
        if module.config._experts_implementation == "auto":
            module.config._experts_implementation = "grouped_mm"


def _names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def run_experts(
    module: Any,
    adapt: Callable[[str, Tensor, Tensor, Tensor], None],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """`adapt` gets a stack's name, its inputs and outputs as [top k, rows, width], and their experts."""
    experts = top_k_index.T.contiguous()
    routing = Routing.of(experts.flatten(), len(module.down_proj))

    def project(name: str, inputs: Tensor) -> Tensor:
        output = _project(module, name, inputs.flatten(0, 1), routing).unflatten(0, experts.shape)
        if module.has_bias:
            output += getattr(module, f"{name}_bias")[experts]
        adapt(name, inputs, output, experts)
        return output  # type: ignore[no-any-return]

    first, second = _names(module)
    inner = project(first, hidden_states.expand(len(experts), -1, -1))
    activate = module.act_fn if first == "up_proj" else module._apply_gate
    output = project(second, activate(inner.flatten(0, 1)).unflatten(0, experts.shape))
    return (output * top_k_weights.T[..., None]).sum(dim=0).to(hidden_states.dtype)


def _project(module: Any, name: str, inputs: Tensor, routing: Routing) -> Tensor:
    """Each row times its expert's matrix, as the model does it."""
    from transformers.integrations.moe import _grouped_linear

    stack = getattr(module, name)
    if module.config._experts_implementation == "eager":
        return by_expert(
            lambda expert, rows: linear(rows, stack[expert].T if module.is_transposed else stack[expert]),
            inputs,
            routing.experts,
        )
    output = _grouped_linear(inputs[routing.order], stack, routing.ends, is_transposed=module.is_transposed)
    return torch.empty_like(output).index_copy_(0, routing.order, output)
