"""Captures CUDA graphs, and compares each with eager launches, on the cache that it was captured over."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import cycle, islice

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.engine.batch import BLOCK_TOKENS, Batch, StepLogits, placeholder_id
from tokenwire_server.runners.torch.graph_inputs import Bucket
from tokenwire_server.runners.torch.graphs import StepGraphs, decode_buckets, mixed_buckets
from tokenwire_server.runners.torch.runner import TorchRunner
from tokenwire_server.startup.capacity import Capacity
from tokenwire_server.startup.comparison import STATE_SLOTS, Comparison, Part, RowError
from tokenwire_server.startup.gpu.memory import run_largest_steps

_SHORTEST_TEXT = 4

# Takes a feature's name. Its context manager logs any error as that feature's fallback, and suppresses it.
Attempt = Callable[[str], AbstractContextManager[None]]


def capture_graphs(
    runner: TorchRunner, comparison: Comparison, capacity: Capacity, attempt: Attempt
) -> StepGraphs | None:
    """Capture and check the graphs. The decode graphs stay in use if the mixed ones fail."""
    # No step is larger than all running requests' contexts.
    step_tokens = min(capacity.step_tokens, capacity.max_running * capacity.context_tokens)
    decode = decode_buckets(min(max(capacity.max_running, capacity.draft_step_tokens), step_tokens))
    mixed = mixed_buckets(capacity.max_running, step_tokens, above=decode[-1].tokens)
    largest = Bucket(step_tokens, decode[-1].sequences)

    def check(graphs: StepGraphs, buckets: Sequence[Bucket]) -> None:
        _compare(comparison, runner, graphs, buckets, capacity)
        if buckets is mixed:  # the graphs must leave memory for sampling, and for an eager step
            limits = capacity.max_running, capacity.step_tokens, capacity.context_tokens
            run_largest_steps(runner, *limits, comparison.adapters[1])

    def add(graphs: StepGraphs, buckets: Sequence[Bucket]) -> StepGraphs:
        graphs.add(buckets, partial(check, graphs, buckets))
        return graphs

    graphs = None
    with attempt("CUDA graphs"):
        graphs = add(runner.new_graphs(largest, capacity.context_tokens, comparison.adapters), decode)
    if graphs and mixed:
        with attempt("CUDA graphs for mixed steps"):
            add(graphs, mixed)
    return graphs


def _compare(
    comparison: Comparison,
    runner: TorchRunner,
    graphs: StepGraphs,
    buckets: Sequence[Bucket],
    capacity: Capacity,
) -> None:
    """Replay each graph on both compared sequences. A graph without LoRA gets only the first."""
    blocks = capacity.window_count or capacity.block_count  # the smaller pool
    longest = min(comparison.length, capacity.context_tokens, blocks // 2 * BLOCK_TOKENS)
    has_states = bool(capacity.state_count)
    first, second = comparison.adapters
    mixes = [[0], [1, 0]] if second and not first else [[1, 0]]
    if longest < _SHORTEST_TEXT or 0 < capacity.state_count < STATE_SLOTS:
        raise UnsupportedError("the cache is too small to check them")

    drawing_wrongly: list[Bucket] = []

    def run(bucket: Bucket, batch: Batch) -> StepLogits:
        """Replay with the last token as a placeholder id, and check the graph's greedy tokens too."""
        sampler = runner.sampler
        sampler.tokens[0], batch.token_ids[-1] = int(batch.token_ids[-1]), placeholder_id(0)
        if (values := graphs.replay(bucket, batch)) is None:
            raise UnsupportedError(f"no graph of {bucket.tokens} tokens takes the adapter")
        logits = sampler.logits_of(values, None, is_drawn=True)
        if sampler.kernel and not logits.tokens.equal(values[:, : sampler.vocabulary_size].argmax(dim=1)):
            drawing_wrongly.append(bucket)
        return logits

    def errors(length: int) -> Iterator[RowError]:
        known = length - 2
        comparison.store_prefix(runner, known)
        # The fewest tokens that each graph serves, so that its padding is tried too.
        for smaller, bucket in zip([0, *(each.tokens for each in buckets)], buckets, strict=False):
            for sequences in mixes:
                parts = _parts(bucket, smaller + 1, sequences, known, has_states)
                yield from comparison.step(partial(run, bucket), parts, 1, (bucket, len(sequences)))
        # The last token needs what a graph has stored for the one before it.
        for turn, position in enumerate((known, known + 1), 1):
            parts = [Part(0, position, position + 1)]
            yield from comparison.step(partial(run, buckets[0]), parts, turn, "stored")

    comparison.judge(errors, longest)
    if drawing_wrongly:
        raise UnsupportedError(f"the graph of {drawing_wrongly[0].tokens} tokens does not draw the best one")


def _parts(bucket: Bucket, tokens: int, sequences: Sequence[int], known: int, has_states: bool) -> list[Part]:
    """A step of up to `tokens` tokens, from sequences whose first `known` tokens are cached.

    Rows are computed again, so that no more blocks are needed. A recurrent model has a state only at `known`.
    """
    chunks = []
    if bucket.mixed or tokens >= 3:  # in a decode bucket the chunks are like drafts, with several logits
        tokens = max(tokens, 3)
        decoding = min(bucket.sequences, tokens) // 2
        left = tokens - decoding
        for sequence in islice(cycle(sequences), bucket.sequences - decoding):
            if count := min(left, known):
                start = 0 if has_states else (known - count) // 2  # so that each size ends elsewhere
                chunks.append(
                    Part(sequence, start, start + count, most_logits=1 if bucket.mixed else count - 1)
                )
                left -= count
        tokens = decoding
    stride = 0 if has_states else max(1, known // max(1, tokens))
    positions = (max(0, known - row * stride) for row in range(tokens))
    return [
        *(Part(s, p, p + 1) for s, p in zip(cycle(sequences[::-1] if chunks else sequences), positions)),
        *chunks,
    ]
