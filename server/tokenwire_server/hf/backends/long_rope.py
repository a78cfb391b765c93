"""Ropes that depend on a sequence's length, as transformers' classes hold them."""

import inspect
from functools import wraps
from types import MethodType
from typing import Any

from torch import Tensor

from tokenwire_server.models.rope import recompute_after


def keep_context_at_switch(model: Any) -> None:
    """Make `generate` pass the whole sequence when it drops its cache at LongRoPE's switch.

    transformers 5.17 passes only the last token there, and so forgets all that came before.
    """
    if not (switch := recompute_after(model.config)) or not model.can_generate():
        return
    prepare = type(model).prepare_inputs_for_generation

    @wraps(prepare)  # `generate` reads its signature
    def prepare_whole(self: Any, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if input_ids.shape[1] == switch + 1:
            kwargs.pop("next_sequence_length", None)
        return prepare(self, input_ids, *args, **kwargs)

    model.prepare_inputs_for_generation = MethodType(prepare_whole, model)


def freeze_frequencies(model: Any) -> None:
    """Skip the length check of a dynamic rope or a LongRoPE, which waits for the device and rules out graphs.

    The check cannot change anything here: a model whose context reaches past the switch goes to `generate`.
    """
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
        # A module with a `forward` of its own has hooks that move its tensors between cards.
        if any(kind in ("dynamic", "longrope") for kind in kinds) and "forward" not in vars(module):
            module.forward = MethodType(inspect.unwrap(type(module).forward), module)
