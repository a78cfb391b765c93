"""One server, with its streams spread over several adapters and then all on the base."""

import tempfile
from pathlib import Path

from benchmarks.harness.random_adapter import save_random_adapter
from benchmarks.harness.results import Results
from benchmarks.harness.systems import grpc_burst, tokenwire_server
from benchmarks.harness.workload import measure, workload_parser


def main() -> None:
    parser = workload_parser(__doc__, streams=[32])
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    options = parser.parse_args()
    names = [f"adapter{number}" for number in range(options.adapters)]
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            save_random_adapter(Path(folder) / name, options.model, options.rank)
        flags = [f"--adapter={name}={folder}/{name}" for name in names]
        with tokenwire_server(options.model, "--speculation", "off", *flags) as ours:
            bursts = {f"{len(names)} adapters": grpc_burst(ours.address, names), "base": ours.burst}
            print(measure(bursts, options, Results("tokens/s")).table())


if __name__ == "__main__":
    main()
