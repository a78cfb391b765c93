"""The torch decoder on one rank's shard. From outside it is the whole model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenwire_server.models.lora.low_rank import BaseLayer, Updates
from tokenwire_server.models.sharding import Shard
from tokenwire_server.models.spec import ModelSpec, Norm
from tokenwire_server.models.weights import Weights
from tokenwire_server.runners.torch.cache import PagedCache
from tokenwire_server.runners.torch.context import ForwardContext
from tokenwire_server.runners.torch.decoder import Decoder
from tokenwire_server.runners.torch.decoder.loader import Loader
from tokenwire_server.runners.torch.operations import RmsNorm
from tokenwire_server.runners.torch.parallel.collectives import Group


class ShardedDecoder:
    """Every rank of the group must make the same forward passes, in the same order."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        use_kernels: bool,
        group: Group,
        whole_layers: dict[str, BaseLayer] | None = None,
    ) -> None:
        """The rank that reads adapters gives `whole_layers`."""
        self._shard = shard = Shard(spec, weights, group.rank, group.ranks)
        loader = _ShardLoader(shard, spec, use_kernels, group)
        self._decoder = Decoder(shard.spec, shard.weights, loader=loader)
        self._layers, self._group = whole_layers or self._decoder.layers(), group
        self.device, self.devices = self._decoder.device, self._decoder.devices

    def layers(self) -> dict[str, BaseLayer]:
        return self._layers

    def place(self, updates: Updates) -> Updates:
        return self._decoder.place(self._shard.updates(updates))

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        context: ForwardContext,
        cache: PagedCache,
        kept_rows: Tensor,
    ) -> Tensor:
        # Only the first rank samples, and on a card its host may not know the last tokens yet.
        return self._decoder.forward(self._group.of_first(token_ids), positions, context, cache, kept_rows)


class _ShardLoader(Loader):
    def __init__(self, shard: Shard, whole: ModelSpec, use_kernels: bool, group: Group) -> None:
        super().__init__(shard.spec, shard.weights, use_kernels)
        self._shard, self._head, self._group = shard, whole.head, group

    def look_up(self, path: str, table: Tensor, token_ids: Tensor) -> Tensor:
        own = token_ids - self._shard.first_tokens[path]
        rows = table.index_select(0, own.clamp(0, len(table) - 1))
        return self._group.sum(rows.masked_fill_(((own < 0) | (own >= len(table)))[:, None], 0))

    def combine(self, path: str) -> Callable[[Tensor], Tensor] | None:
        if self._head and path == self._head.path:
            return partial(self._side_by_side, self._head.outputs)
        return self._group.sum if path in self._shard.columns else None

    def norm(self, norm: Norm | None, device: torch.device) -> RmsNorm | None:
        own = super().norm(norm, device)
        if not (own and norm and norm.ranks > 1):
            return own
        return replace(own, over_ranks=partial(self._mean_among, norm.ranks))

    def _side_by_side(self, width: int, own: Tensor) -> Tensor:
        each = -(-width // self._group.ranks)
        stack = self._group.stacked(pad(own, (0, each - own.shape[1])))
        return stack.transpose(0, 1).flatten(1)[:, :width].contiguous()

    def _mean_among(self, neighbours: int, x: Tensor) -> Tensor:
        first = self._group.rank // neighbours * neighbours
        return self._group.stacked(x)[first : first + neighbours].mean(0)
