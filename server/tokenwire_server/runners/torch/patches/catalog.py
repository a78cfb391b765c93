"""Which patches a model can take."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.hf.lora.experts import stack_shapes
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.models import placement
from tokenwire_server.models.families import describe
from tokenwire_server.runners.torch.mixers import batched_mixers
from tokenwire_server.runners.torch.patches import experts, four_bit, invariance, layers, recurrence
from tokenwire_server.runners.torch.patches.patch import FOUR_BIT, Patch


def patches_for(model: Any, hooks: AdapterHooks, test_attention: Callable[..., None]) -> list[Patch]:
    """In the order of installing: fused layers join the products that they find."""
    patches, decoding = [], {*model.get_decoder().modules(), model.get_output_embeddings()}
    modules = [module for module in model.modules() if module in decoding]  # a vision tower never runs
    if linears := list(filter(four_bit.is_four_bit, modules)):
        patches.append(Patch(FOUR_BIT, partial(four_bit.install, linears, model.dtype)))
        install = partial(invariance.install, modules, model.dtype, test_attention)
        patches.append(Patch("batch-invariant kernels", install))
    if stacked := list(filter(stack_shapes, modules)):
        patches.append(Patch("expert kernel", partial(experts.install, stacked)))
    if mixers := batched_mixers(model):
        patches.append(Patch("recurrence kernels", partial(recurrence.install, mixers)))
    # Between cards, it is the stock layers' hooks that move the tensors.
    if len(placement.devices_of(model)) == 1:
        with suppress(UnsupportedError):  # a model without a spec keeps its own layers
            patches.append(Patch("fused layers", partial(layers.install, model, describe(model), hooks)))
    return patches
