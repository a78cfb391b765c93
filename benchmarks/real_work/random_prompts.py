"""What speculation costs on the throughput benchmark's random prompts, where little can be drafted."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence

from benchmarks.harness.results import markdown_line, streams_column
from benchmarks.harness.systems import tokenwire_server
from benchmarks.harness.workload import NEW_TOKENS, PROMPT_TOKENS, complete, new_prompts, tokens_per_second

_FEWEST_PAIRS = 8
# Student's t for 95% at the fewest pairs, so the interval errs on the wide side.
_T_95 = 2.36


def mean_and_interval(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean, and the ends of its 95% confidence interval."""
    logs = [math.log(ratio) for ratio in ratios]
    mean, margin = statistics.fmean(logs), _T_95 * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def table_lines(model: str, callers: Sequence[int], seconds: float) -> Iterator[str]:
    """Both servers get each burst, and take turns to go first, for `seconds` at each number of callers."""
    flags = ("--quantize", "int8", "--speculation")
    with tokenwire_server(model, *flags, "auto") as auto, tokenwire_server(model, *flags, "off") as off:

        def ratio(streams: int, auto_first: bool) -> float:
            prompts = new_prompts(streams, PROMPT_TOKENS)
            order = (auto, off) if auto_first else (off, auto)
            rates = {side: tokens_per_second(complete(side.burst, prompts, NEW_TOKENS)) for side in order}
            return rates[auto] / rates[off]

        yield markdown_line(["random prompts", "pairs", "speculation auto over off", "95% interval"])
        yield markdown_line(["---"] * 4)
        for streams in callers:
            ratio(streams, auto_first=True)  # warm-up
            ratios: list[float] = []
            deadline = time.monotonic() + seconds
            while len(ratios) < _FEWEST_PAIRS or time.monotonic() < deadline:
                ratios += [ratio(streams, auto_first) for auto_first in (True, False)]
            mean, low, high = mean_and_interval(ratios)
            row = [streams_column(streams), str(len(ratios)), f"{mean:.3f}", f"{low:.3f}-{high:.3f}"]
            yield markdown_line(row)
