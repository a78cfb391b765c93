"""Times every feature through gRPC, HTTP, the Python client and the command, each beside a peer."""

import argparse
from pathlib import Path

from benchmarks.features import table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="for the peers' packages and models")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    table.add_arguments(parser)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    table.write(options)


if __name__ == "__main__":
    main()
