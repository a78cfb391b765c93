"""The forward context: one step's batch, and the operations that a decoder runs on its rows.

This one is plain torch, which runs on any device and is the reference for kernels/context.py.
"""

from collections.abc import Collection, Mapping
from functools import cached_property, partial

from torch import Tensor

from tokenwire_server.engine.batch import Batch
from tokenwire_server.models.lora.low_rank import by_expert
from tokenwire_server.models.spec import Activation, ClampedSwiglu
from tokenwire_server.models.weights import dense
from tokenwire_server.models.weights.fp8 import Fp8
from tokenwire_server.runners.torch import operations, recurrence
from tokenwire_server.runners.torch.adapters import adapted_paths, lora_segments
from tokenwire_server.runners.torch.attention import PlainAttention
from tokenwire_server.runners.torch.cache import KVLayer
from tokenwire_server.runners.torch.operations import Residual, RmsNorm, Rotation, Routing, Scoring
from tokenwire_server.runners.torch.states import StateGroups


class ForwardContext:
    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.adapted_paths: Collection[str] = adapted_paths(batch)

    @cached_property
    def _attention(self) -> PlainAttention:
        return PlainAttention(self.batch)

    @cached_property
    def _states(self) -> StateGroups:
        return StateGroups(self.batch)

    def store(self, key: Tensor, value: Tensor, cache: KVLayer, window: int | None) -> None:
        """Write the step's keys and values, [rows, heads, head size], to their blocks."""
        slots = self._attention.slots(window, key.device)
        cache[0][slots], cache[1][slots] = key, value

    def rotate_and_store(
        self, query: Tensor, new: KVLayer | None, cache: KVLayer, window: int | None, rotation: Rotation
    ) -> Tensor:
        """Rotate and `store` any new keys and values, and return the rotated queries."""
        if new:
            self.store(*rotation.keys_and_values(*new), cache, window)
        return rotation.queries(query)

    def attend(self, query: Tensor, cache: KVLayer, scoring: Scoring) -> Tensor:
        """Attention over the cache, which must have the step's own keys and values."""
        return self._attention.attend(query, cache, scoring)

    def adapt(
        self,
        outputs: Mapping[str, Tensor],
        inputs: Tensor,
        is_head: bool = False,
        experts: Tensor | None = None,
    ) -> None:
        """Add each row's adapter to the outputs of the layers at those paths, in place.

        Several outputs are column ranges of one tensor. A stack's tensors are [top k, rows, width], and
        `experts` is [top k, rows].
        """
        for rows, adapter in lora_segments(self.batch, is_head):
            for path in outputs.keys() & adapter.updates.keys():
                chosen = None if experts is None else experts[:, rows]
                adapter.updates[path].apply(inputs[..., rows, :], outputs[path][..., rows, :], chosen)

    def norm(self, norm: RmsNorm | None, x: Tensor) -> Tensor:
        return norm(x) if norm else x

    def add_and_norm(self, residual: Residual, hidden: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        return residual(hidden, branch)

    def activate(self, activation: Activation | ClampedSwiglu, gate: Tensor, up: Tensor | None) -> Tensor:
        return operations.activate(activation, gate, up)

    def grouped_linear(self, x: Tensor, stack: Tensor | Fp8, routing: Routing) -> Tensor:
        """Each row times its expert's matrix. `stack` is [experts, outputs, inputs]."""
        return by_expert(lambda expert, rows: rows @ dense(stack[expert], rows.dtype).T, x, routing.experts)

    def convolve(self, weights: Tensor, bias: Tensor, slots: Tensor, x: Tensor) -> Tensor:
        """Advance each sequence from one of its `slots` into the other. See recurrence.py."""
        return self._states.run(partial(recurrence.convolve, weights, bias), slots, x)

    def scan(self, delta_rule: bool, slots: Tensor, *inputs: Tensor) -> Tensor:
        return self._states.run(partial(recurrence.scan, delta_rule), slots, *inputs)
