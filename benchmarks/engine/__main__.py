"""Measures the Python around a model: beside an earlier commit, and on a simulated device."""

import tempfile
from pathlib import Path

from benchmarks.engine import cpu_time, device_share, regression
from benchmarks.engine.commits import unpack
from benchmarks.harness.results import Results
from benchmarks.harness.workload import workload_parser

_PARTS = {
    "cpu-time": cpu_time.report,
    "simulated-device": device_share.report,
    "regression": regression.report,
}


def main() -> None:
    parser = workload_parser(__doc__, streams=[1, 8, 32])
    parser.add_argument("--against", required=True, help="the commit to compare with")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--seconds", type=float, default=4, help="of each round of a steady load")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.scratch = Path(scratch)
        options.earlier = unpack(options.against, options.scratch / "earlier")
        for part in options.parts:
            findings = [item.table() if isinstance(item, Results) else item for item in _PARTS[part](options)]
            print(f"\n## {part}", *findings, sep="\n\n", flush=True)


if __name__ == "__main__":
    main()
