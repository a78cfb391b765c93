"""The fallback for a classifier or an embedder: transformers' class, on a batch padded on the right."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tokenwire_server.api.pooling import Pooling
from tokenwire_server.decoding.sampler_io import Logits
from tokenwire_server.hf.lora.attached import without_peft
from tokenwire_server.hf.lora.hooks import AdapterHooks
from tokenwire_server.hf.pooling.heads import head_shapes
from tokenwire_server.models import gpu
from tokenwire_server.models.lora.low_rank import BaseLayer, Updates

# What one more pass costs, counted in tokens.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 32, 2048


def batches_of(lengths: Sequence[int], pass_tokens: int) -> list[range]:
    """Cut ascending lengths into the batches that cost least, as padded tokens plus `pass_tokens` each."""
    costs, starts = [0], [0]  # of the best cut of each first few: its cost, and where its last batch starts
    for end, longest in enumerate(lengths, 1):
        cost, start = min((costs[n] + pass_tokens + (end - n) * longest, n) for n in range(end))
        costs.append(cost)
        starts.append(start)
    batches, end = [], len(lengths)
    while end:
        batches.append(range(starts[end], end))
        end = starts[end]
    return batches[::-1]


@dataclass(frozen=True, eq=False)
class PaddedAdapter:
    updates: Updates
    head: Mapping[str, Tensor] = field(
        default_factory=dict
    )  # in place of the model's parameters of those names


class PaddedModel:
    """One thread may run it at a time, since an adapter's own head is swapped in for a pass."""

    takes_padding = True  # otherwise each input has a pass of its own

    def __init__(self, model: PreTrainedModel, pooling: Pooling) -> None:
        self.model = model
        self.has_own_head, self._reads_logits = not pooling.modes, pooling.reads_logits
        self._hooks = AdapterHooks(model)
        self._module = model if self.has_own_head or self._reads_logits else model.base_model
        # Loading an adapter reads these, and not the model, which may then hold another adapter's head.
        self._head = {name: model.get_parameter(name) for name in head_shapes(model) if self.has_own_head}
        self._layers = self._hooks.layers()
        for path, layer in self._layers.items():
            if f"{path}.weight" in self._head and layer.weight:
                self._layers[path] = replace(layer, weight=layer.weight().detach)
        self._device = model.device
        self.pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
        called = self._module if without_peft(model) is model else without_peft(model)
        self._accepted = signature(called.forward).parameters.keys()

    def layers(self) -> dict[str, BaseLayer]:
        return self._layers

    def prepare(self, updates: Updates, head: Mapping[str, Tensor] | None = None) -> PaddedAdapter:
        placed = {name: each.to(self._head[name]) for name, each in (head or {}).items()}
        return PaddedAdapter(self._hooks.prepare(updates), placed)

    def passes(self, lengths: Sequence[int]) -> list[range]:
        if not self.takes_padding:
            return [range(n, n + 1) for n in range(len(lengths))]
        return batches_of(lengths, _GPU_PASS_TOKENS if gpu.is_gpu(self._device) else _CPU_PASS_TOKENS)

    def run(
        self,
        token_ids: Sequence[Sequence[int]],
        type_ids: Sequence[Sequence[int]],
        adapter: PaddedAdapter | None,
    ) -> list[Logits]:
        """Each input's scores, or a row for each token. A causal reranker gives its last token's logits."""
        ids, mask, types = np.zeros((3, len(token_ids), max(map(len, token_ids))), np.int64)
        ids[:] = self.pad_id
        for row, (tokens, segments) in enumerate(zip(token_ids, type_ids, strict=True)):
            ids[row, : len(tokens)], mask[row, : len(tokens)], types[row, : len(segments)] = (
                tokens,
                1,
                segments,
            )
        arrays = {"input_ids": ids, "attention_mask": mask}
        if any(type_ids) and "token_type_ids" in self._accepted:
            arrays["token_type_ids"] = types
        inputs: dict[str, Any] = {
            name: torch.from_numpy(each).to(self._device) for name, each in arrays.items()
        }
        if "use_cache" in self._accepted:
            inputs["use_cache"] = False
        ends = [len(tokens) - 1 for tokens in token_ids]
        if self._reads_logits and "logits_to_keep" in self._accepted:
            kept, places = np.unique(ends, return_inverse=True)
            inputs["logits_to_keep"], ends = torch.from_numpy(kept).to(self._device), places.tolist()
        with torch.inference_mode(), self._hooks.applied_throughout(adapter.updates if adapter else None):
            if adapter and adapter.head:
                output = torch.func.functional_call(self._module, dict(adapter.head), kwargs=inputs)
            else:
                output = self._module(**inputs)
            if self._reads_logits:
                rows = output.logits[[*range(len(ends))], ends][:, None]
            else:
                rows = output.logits if self.has_own_head else output[0]
            values: Logits = rows.float().cpu().numpy()
        if values.ndim == 2:
            return list(values)
        return [own[: len(tokens)] for own, tokens in zip(values, token_ids, strict=True)]
