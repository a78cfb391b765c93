"""Runs stacks of experts on the grouped kernel.

transformers' `batched_mm` copies an expert for each row. Its `grouped_mm` waits for the device on cards
before Hopper, which rules out CUDA graphs.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from tokenwire_server.hf.lora.experts import run_experts, stack_at, stack_shapes
from tokenwire_server.runners.torch.attention import IMPLEMENTATION
from tokenwire_server.runners.torch.kernels.linear import experts
from tokenwire_server.runners.torch.patches.patch import override


def _forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    return run_experts(module, lambda *_: None, *args, **kwargs)


ExpertsInterface.register(IMPLEMENTATION, _forward)


def install(modules: Sequence[Any], undo: ExitStack) -> None:
    stacks = [stack_at(module, name) for module in modules for name in stack_shapes(module)]
    for stack in {(stack.shape, stack.device): stack for stack in stacks}.values():
        experts.self_test(stack)
    for module in modules:
        override(undo, module, "grouped_linear", experts.grouped_linear)
        config = module.config
        undo.callback(setattr, config, "_experts_implementation", config._experts_implementation)
        config._experts_implementation = IMPLEMENTATION
