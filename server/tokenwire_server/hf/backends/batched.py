"""Batches a family without a spec: transformers' own class, with our paged attention in place of its own."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.hf import placed
from tokenwire_server.hf.backends.long_rope import freeze_frequencies
from tokenwire_server.hf.lora.experts import avoid_copying_experts
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.hf.reference import output_rows
from tokenwire_server.models import rope
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates
from tokenwire_server.runners.torch.cache import PagedCache
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.decoder import image_features
from tokenwire_server.runners.torch.operations import Scoring

_IMPLEMENTATION = "tokenwire"


def why_not_batched(model: PreTrainedModel, context_tokens: int, why_no_spec: str) -> str:
    """Empty if the model's class can take our attention."""
    layer_types = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    if kinds := set(layer_types) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(kinds))} layers, and {why_no_spec}"
    if rope.changes_within(model.config, context_tokens):
        return f"its rope changes with length, and {why_no_spec}"
    return (
        ""
        if model.is_backend_compatible()
        else f"{type(model).__name__} has attention that cannot be replaced"
    )


class BatchedModel:
    """A TorchModel. It switches the model to paged attention for good."""

    def __init__(self, model: PreTrainedModel, has_head: bool = True) -> None:
        model.set_attn_implementation(_IMPLEMENTATION)
        avoid_copying_experts(model)
        freeze_frequencies(model)
        self._model, self._has_head, self._hooks = model, has_head, AdapterHooks(model)
        self._hooks.hook_all()  # so that the kernel self-test meets each layer that an adapter may change
        self.device, self.devices = model.device, placed.devices_of(model)

    def layers(self) -> dict[str, BaseLayer]:
        return self._hooks.layers()

    def place(self, updates: Updates) -> Updates:
        return self._hooks.prepare(updates)

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        context: ForwardContext,
        cache: PagedCache,
        kept_rows: Tensor,
    ) -> Tensor:
        model, images = self._model, context.batch.images
        with self._hooks.applied(context.adapt, context.adapted_paths), ExitStack() as hooks:
            if images:  # the first features replace embeddings, and Qwen3-VL adds more after its first layers
                modules = [model.get_input_embeddings(), *model.get_decoder().layers]
                for depth, module in enumerate(modules[: images.features.shape[1]]):
                    hooks.enter_context(module.register_forward_hook(partial(_with_features, context, depth)))
            return output_rows(
                model,
                self._has_head,
                # accelerate would move a tensor to the first GPU, and the head may be on another.
                kept_rows.tolist() if len(self.devices) > 1 else kept_rows,
                input_ids=token_ids[None],
                position_ids=positions.unsqueeze(-2),  # a multimodal rope has its axes first
                # Without a mask, transformers waits for the device to learn whether sequences are packed.
                attention_mask=torch.ones_like(token_ids, dtype=torch.bool)[None],
                tokenwire=_Call(context, cache, count()),
            )


def _with_features(context: ForwardContext, depth: int, _: Any, __: Any, hidden: Tensor) -> Tensor:
    rows, features = image_features(context, depth, hidden)
    return (hidden.index_add if depth else hidden.index_copy)(1, rows, features[None])


@dataclass(frozen=True)
class _Call:
    """The one keyword of ours that the model hands down to its attention layers."""

    context: ForwardContext
    cache: PagedCache
    layer_numbers: Iterator[int]


@dataclass(frozen=True)
class _CausalMask:
    """Stands in for the mask. Some models tell a layer's window to their mask and to nothing else."""

    window: int | None


def _describe_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _CausalMask:
    if use_vmap:  # transformers sets it when a model lays a pattern of its own over the causal one
        raise UnsupportedError("the model has a custom attention mask")
    return _CausalMask(local_size)


def _paged_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _CausalMask,
    *,
    tokenwire: _Call,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, rows, head size] and returns [1, rows, heads, head size]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scoring = Scoring(
        query.shape[-1] ** -0.5 if scaling is None else scaling, attention_mask.window, softcap, s_aux
    )
    cache = tokenwire.cache.layer(next(tokenwire.layer_numbers), key, value, scoring.window)
    tokenwire.context.store(key, value, cache, scoring.window)
    return tokenwire.context.attend(query, cache, scoring)[None], None


AttentionInterface.register(_IMPLEMENTATION, _paged_attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _describe_mask)
