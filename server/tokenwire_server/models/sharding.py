"""One rank's shard of a model, as in Megatron-LM: mixers by heads, MLPs by width and tables by tokens.

A sublayer's first layers keep some outputs, and its last keeps those inputs. That one's results are partial,
and their sum over the ranks is the whole.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models import spec as parts
from tokenwire_server.models.lora.low_rank import LowRank, Updates
from tokenwire_server.models.spec import Linear, ModelSpec, Norm, Vector
from tokenwire_server.models.weights import Entry, Weights
from tokenwire_server.models.weights.cuts import INPUTS, OUTPUTS, Cut

_Indices = NDArray[np.int64]
_Recurrence = parts.GatedDelta | parts.Mamba2
_CHANNELS = -3  # of a convolution's weight


class Shard:
    """Raises UnsupportedError, which names the size, if the ranks cannot share one evenly."""

    def __init__(self, spec: ModelSpec, weights: Weights, rank: int, ranks: int) -> None:
        self._whole, self._rank, self._ranks = weights, rank, ranks
        self._cuts: dict[Entry, Cut] = {}
        self._linears: dict[Linear, Linear] = {}  # layers may share keys and values
        self._rows: dict[str, list[int]] = defaultdict(list)  # by path, the outputs that it keeps
        self.columns: dict[str, _Indices] = {}  # by path, the inputs of each layer with partial results
        self.first_tokens: dict[str, int] = {}  # of each embedding table, by path
        for embedding in spec.all(parts.Embedding):
            tokens = self._tokens(weights.entry(embedding.path).shape[0])
            self.first_tokens[embedding.path] = int(tokens[0])
            self._cut(embedding.path, OUTPUTS, tokens)
        layers = (
            replace(layer, sublayers=tuple(map(self._sublayer, layer.sublayers))) for layer in spec.layers
        )
        head = spec.head and self._outputs(spec.head, self._tokens(spec.head.outputs))
        self.spec = replace(spec, layers=tuple(layers), head=head)
        self.weights = self._cut_weights()

    def updates(self, whole: Updates) -> Updates:
        return {path: self._update(path, update) for path, update in whole.items()}

    def _update(self, path: str, update: LowRank) -> LowRank:
        if path in self.columns:  # a gain distributes over the sum, and a shift must count once
            down = Cut(INPUTS, self.columns[path])(update.down)
            return replace(update, down=down, shift=None if self._rank else update.shift)
        if path not in self._rows:
            return update
        rows = np.array(self._rows[path])
        gain, shift = (None if each is None else Cut(-1, rows)(each) for each in (update.gain, update.shift))
        return LowRank(update.down, Cut(OUTPUTS, rows)(update.up), gain, shift)

    def _cut_weights(self) -> Weights:
        for path, (linear, *_) in self.spec.linears_by_path().items():
            outputs, inputs = (INPUTS, OUTPUTS) if linear.transposed else (OUTPUTS, INPUTS)
            if path in self.columns:
                self._cut(path, inputs, self.columns[path])
            elif path in self._rows:
                self._cut(path, outputs, np.array(self._rows[path]), with_bias=True)
        counted_once = {self._whole.bias_entry(path) for path in self.columns} if self._rank else set()
        entries = {name: entry for name, entry in self._whole.entries.items() if entry not in counted_once}
        shards = {entry: entry.part(cut) for entry, cut in self._cuts.items()}
        return replace(self._whole, entries=entries).replaced(shards)

    def _sublayer(self, sublayer: parts.Sublayer) -> parts.Sublayer:
        match operation := sublayer.operation:
            case parts.Attention():
                operation = self._attention(operation)
            case parts.ShortConvolution():
                operation = self._short_convolution(operation)
            case parts.GatedDelta() | parts.Mamba2():
                operation = self._recurrence(operation)
            case parts.Mlp():
                operation = self._mlp(operation)
            case parts.Experts():
                shared = operation.shared and self._mlp(operation.shared)
                operation = replace(operation, routed=self._mlp(operation.routed), shared=shared)
        return replace(sublayer, operation=operation)

    def _attention(self, whole: parts.Attention) -> parts.Attention:
        kv = whole.kv
        heads = self._share(whole.heads, "attention heads")
        kv_heads = self._share_or_copy(kv.heads, "key-value heads")

        def by_head(linear: Linear, own: _Indices, count: int) -> Linear:
            return self._outputs(linear, _widened(own, linear.outputs // count))

        def norm(norm: Norm | None, own: _Indices) -> Norm | None:
            if not norm or norm.size == whole.head_size:
                return norm
            return self._norm(norm, _widened(own, whole.head_size), groups=1, ranks=self._ranks)

        return replace(
            whole,
            heads=len(heads),
            query=by_head(whole.query, heads, whole.heads),
            kv=parts.KeysAndValues(
                len(kv_heads),
                by_head(kv.key, kv_heads, kv.heads),
                kv.value and by_head(kv.value, kv_heads, kv.heads),
                norm(kv.key_norm, kv_heads),
                norm(kv.value_norm, kv_heads),
            ),
            output=self._inputs(whole.output, _widened(heads, whole.output.inputs // whole.heads)),
            sinks=whole.sinks and self._vector(whole.sinks, heads),
            query_norm=norm(whole.query_norm, heads),
            gate=whole.gate and by_head(whole.gate, heads, whole.heads),
        )

    def _short_convolution(self, whole: parts.ShortConvolution) -> parts.ShortConvolution:
        channels = self._share(whole.convolution.channels, "convolution channels")
        return parts.ShortConvolution(
            self._outputs(whole.input, channels),
            self._outputs(whole.input_gate, channels),
            self._outputs(whole.output_gate, channels),
            self._convolution(whole.convolution, channels),
            self._inputs(whole.output, channels),
        )

    def _recurrence(self, whole: _Recurrence) -> _Recurrence:
        heads = self._share(whole.heads, "recurrent heads")
        key_heads = self._share_or_copy(whole.key_heads, "recurrent key heads")
        values, keys = _widened(heads, whole.value_size), _widened(key_heads, whole.key_size)
        key_width, value_width = whole.key_heads * whole.key_size, whole.heads * whole.value_size
        own: dict[str, Any]
        if isinstance(whole, parts.GatedDelta):
            mixed = np.concatenate([keys, key_width + keys, 2 * key_width + values])
            own = {"beta": self._outputs(whole.beta, heads)}
        else:
            mixed = np.concatenate([values, value_width + keys, value_width + key_width + keys])
            groups = len(self._share_or_copy(whole.norm.groups, "groups of a recurrent norm"))
            norm = self._norm(whole.norm, values, groups, ranks=max(1, self._ranks // whole.norm.groups))
            own = {"skip": self._vector(whole.skip, heads), "norm": norm}
        return replace(
            whole,
            heads=len(heads),
            key_heads=len(key_heads),
            mixed=self._outputs(whole.mixed, mixed),
            convolution=self._convolution(whole.convolution, mixed),
            step=self._outputs(whole.step, heads),
            step_bias=self._vector(whole.step_bias, heads),
            log_rate=self._vector(whole.log_rate, heads),
            gate=self._outputs(whole.gate, values),
            output=self._inputs(whole.output, values),
            **own,
        )

    def _mlp(self, whole: parts.Mlp) -> parts.Mlp:
        if isinstance(whole.up, parts.LayerInput):  # Gemma 4's is too small to be worth a sum
            return whole
        width = self._share(whole.down.inputs, "hidden units of an MLP")
        gate, up = self._outputs(whole.gate, width), whole.up and self._outputs(whole.up, width)
        return replace(whole, gate=gate, up=up, down=self._inputs(whole.down, width))

    def _share(self, count: int, name: str) -> _Indices:
        if count % self._ranks:
            raise UnsupportedError(f"{self._ranks} ranks cannot share its {count} {name} evenly")
        return _widened(np.array([self._rank]), count // self._ranks)

    def _share_or_copy(self, count: int, name: str) -> _Indices:
        """With more ranks than these, neighbouring ranks each hold a copy of one."""
        if self._ranks % count == 0:
            return np.array([self._rank * count // self._ranks])
        return self._share(count, name)

    def _tokens(self, count: int) -> _Indices:
        """Added tokens make a vocabulary of any size, so the last rank may have fewer."""
        each = -(-count // self._ranks)
        return np.arange(count)[self._rank * each :][:each]

    def _outputs(self, whole: Linear, own: _Indices) -> Linear:
        """The parts of a fused module then lie one after another, even if they took turns."""
        if whole not in self._linears:
            rows, all_rows = self._rows[whole.path], whole.rows()
            self._linears[whole] = replace(whole, outputs=len(own), first_output=len(rows), runs=(), period=0)
            rows += (
                own + all_rows.start if isinstance(all_rows, slice) else np.array(all_rows)[own]
            ).tolist()
        return self._linears[whole]

    def _inputs(self, whole: Linear, own: _Indices) -> Linear:
        self.columns[whole.path] = own
        return replace(whole, inputs=len(own))

    def _vector(self, whole: Vector, own: _Indices) -> Vector:
        self._cut(whole.path, -1, own)
        return replace(whole, size=len(own))

    def _norm(self, whole: Norm, own: _Indices, groups: int, ranks: int) -> Norm:
        if whole.path:
            self._cut(whole.path, -1, own)
        return replace(whole, size=len(own) // groups, groups=groups, ranks=ranks)

    def _convolution(self, whole: parts.Convolution, own: _Indices) -> parts.Convolution:
        self._cut(whole.path, _CHANNELS, own, with_bias=True)
        return replace(whole, channels=len(own))

    def _cut(self, path: str, axis: int, own: _Indices, with_bias: bool = False) -> None:
        self._cuts[self._whole.entry(path)] = Cut(axis, own)
        if with_bias and (bias := self._whole.bias_entry(path)):
            self._cuts[bias] = Cut(-1, own)


def _widened(groups: _Indices, size: int) -> _Indices:
    """The members of those groups, which each have `size`."""
    return (groups[:, None] * size + np.arange(size)).ravel()
