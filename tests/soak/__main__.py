"""Runs a server at 4 times its capacity, then shared by two keys, and says whether it held."""

import argparse
import statistics
import sys

from tests.soak.run import soak
from tests.soak.sharing import share

_PERIODS, _WARM_UP_PERIODS = 10, 2
_MOST_GROWTH = 0.05
_SLOWEST_PROBE_SECONDS = 0.1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--parts", nargs="+", choices=["overload", "sharing"], default=["overload", "sharing"]
    )
    options = parser.parse_args()
    faults = _overload(options) if "overload" in options.parts else []
    faults += share(options.model, options.seconds) if "sharing" in options.parts else []
    print("\n".join(["FAILED", *faults[:20]]) if faults else "PASSED")
    return bool(faults)


def _overload(options):
    # The cache is too small for 16 requests, so that some are preempted.
    found = soak(options.model, options.seed, places=16, cache_bytes=2**24, seconds=options.seconds)

    for (kind, status), count in sorted(found.outcomes.items()):
        print(f"{count:8} {kind}: {status}")
    # Medians, because the requests in flight come and go.
    size = len(found.memory) // _PERIODS
    medians = [statistics.median(found.memory[n * size :][:size]) / 1e6 for n in range(_PERIODS)]
    growth = max(medians[_WARM_UP_PERIODS:]) / min(medians[_WARM_UP_PERIODS:]) - 1
    settled = found.memory[_WARM_UP_PERIODS * size :]
    probe, slowest = statistics.quantiles(found.probe_seconds, n=100)[-1], max(found.probe_seconds)
    print(f"{found.swaps} adapter changes, {found.metrics['tokenwire_preemptions_total']:.0f} preemptions")
    print("median MB in each tenth of the run:", *(f"{median:.0f}" for median in medians))
    print(f"after warm-up, {growth:.1%} apart; samples: {min(settled) / 1e6:.0f} to {max(settled) / 1e6:.0f}")
    print(f"{len(found.probe_seconds)} probes: p99 {1000 * probe:.1f} ms, slowest {1000 * slowest:.0f} ms")
    faults = found.faults + ["memory was not flat"] * (growth > _MOST_GROWTH)
    return faults + ["probes were slow"] * (probe >= _SLOWEST_PROBE_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
