"""Steps as CUDA graphs, which spare the launch of each kernel from Python.

A graph repeats its launches on the same memory. So a batch is padded to a captured bucket and copied into
buffers that stay, and the logits and the sampled tokens come back in buffers that stay too. A small step
takes a decode bucket, in which every row may have logits, as a draft's must. A larger step takes a mixed one.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain, product

import torch
from torch import Tensor

from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.models import gpu
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.cache import PagedCache
from tokenwire_server.runners.torch.graph_inputs import Bucket, GraphInputs
from tokenwire_server.runners.torch.kernels.context import KernelContext
from tokenwire_server.runners.torch.parallel.followers import Followers
from tokenwire_server.runners.torch.sampling import DeviceSampler

# With more sequences, a step takes longer on the device than its launches take in Python.
_MOST_SEQUENCES = 256
# A step with an adapter of higher rank, loaded after the capture, goes without a graph.
_LEAST_RANK_ROOM = 256


def decode_buckets(most_rows: int) -> list[Bucket]:
    """Decode buckets are few: each costs a capture, and padding is cheap in a memory-bound step."""
    sizes = _up_to(min(most_rows, _MOST_SEQUENCES), (1, 2, 4, 8, 16, 24, *range(32, _MOST_SEQUENCES, 16)))
    return [Bucket(size, size) for size in sizes]


def mixed_buckets(max_running: int, step_tokens: int, above: int = 0) -> list[Bucket]:
    """Mixed buckets lie closer together: from a few hundred rows on, each padded row costs time."""
    sizes = _up_to(
        step_tokens, (16, *range(32, 256, 32), *range(256, 1024, 64), *range(1024, step_tokens, 256))
    )
    return [
        Bucket(size, min(size, max_running, _MOST_SEQUENCES), mixed=True) for size in sizes if size > above
    ]


def _up_to(largest: int, sizes: Sequence[int]) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]


class StepGraphs:
    def __init__(
        self,
        forward: Callable[[Tensor, Tensor, KernelContext, Tensor], Tensor],
        new_context: Callable[[Batch], KernelContext],
        cache: PagedCache,
        sampler: DeviceSampler,
        followers: Followers,
        largest: Bucket,
        context_tokens: int,
        adapters: Collection[PlacedAdapter | None],
    ) -> None:
        """`adapters` cover every layer that a later adapter may change. A None adds graphs without LoRA."""
        self._forward, self._new_context, self._sampler = forward, new_context, sampler
        self._followers = followers
        self._device = device = sampler.tokens.device
        self._variants = {adapter is not None for adapter in adapters}
        self._adapted_paths = {path for adapter in filter(None, adapters) for path in adapter.updates}
        self._most_rank = max([_LEAST_RANK_ROOM, *(adapter.rank for adapter in filter(None, adapters))])
        for tensor in chain(*cache.layers.values()):
            tensor.zero_()  # an earlier comparison's keys in this memory would hide a graph that stores none
        # A prefill shows the sizes of the layers' tiles, and of a row of logits.
        step, zeros = (
            new_context(Batch.of([Span([0, 0], 0, [0], 2)])),
            torch.zeros(2, dtype=torch.long, device=device),
        )
        columns = forward(zeros, zeros, step, zeros).shape[1]
        tile_rows, slides = step.tables_on(device).prefill_tiles.keys(), any(cache.windows.values())
        self._inputs = GraphInputs(largest, context_tokens, tile_rows, slides, bool(cache.states), device)
        self._logits = torch.zeros(largest.sequences, columns, dtype=torch.float32, device=device)
        self._replays: dict[tuple[Bucket, bool], Callable[[], None]] = {}
        self.buckets: list[Bucket] = []  # the buckets in use; a step takes the first that it fits

    @torch.inference_mode()
    def add(self, buckets: Sequence[Bucket], check: Callable[[], None]) -> None:
        """Capture each bucket's graphs, and use them unless `check`, which may `replay` them, raises."""
        recorder = gpu.GraphRecorder(self._device)
        self._inputs.clear()  # a capture also runs the step
        try:
            with self._followers.repeating("capture", buckets):
                # The smaller ones then fit in the memory of the largest. All ranks take the same order.
                for key in product(reversed(buckets), sorted(self._variants)):
                    self._replays[key] = recorder.record(partial(self._work, *key))
            check()
        except Exception:
            self.discard(buckets)
            raise
        self.buckets += buckets

    def discard(self, buckets: Sequence[Bucket]) -> None:
        """Drop the graphs of one `add`, which frees their pool."""
        self._replays = {key: replay for key, replay in self._replays.items() if key[0] not in buckets}
        self._followers.ask("discard", buckets)

    def run(self, batch: Batch) -> Tensor | None:
        """The batch's logits from a graph, or None if no graph fits it."""
        bucket = next((bucket for bucket in self.buckets if bucket.fits(batch)), None)
        return self.replay(bucket, batch) if bucket else None

    @torch.inference_mode()
    def replay(self, bucket: Bucket, batch: Batch) -> Tensor | None:
        """Run a batch that fits the bucket. None if its adapters go beyond those of the capture."""
        step = self._new_context(batch)
        replay = self._replays.get((bucket, bool(step.adapted_paths)))
        if not (
            replay
            and step.most_rank <= self._most_rank
            and self._adapted_paths.issuperset(step.adapted_paths)
        ):
            return None
        with self._followers.repeating("replay", bucket, batch), gpu.selected(self._device):
            self._inputs.fill(bucket, step)
            replay()
        return self._logits[: len(batch.logit_rows)]

    def _work(self, bucket: Bucket, adapted: bool) -> None:
        inputs, step = self._inputs, self._inputs.static_step(bucket, self._new_context)
        if adapted:
            step.adapted_paths, step.most_rank = self._adapted_paths, self._most_rank
        token_ids = self._sampler.fill_placeholders(inputs.token_ids(bucket))
        logits = self._logits[: bucket.sequences]
        logits.copy_(self._forward(token_ids, inputs.positions(bucket), step, inputs.kept_rows(bucket)))
        self._sampler.draw(logits, inputs.settings(bucket))
