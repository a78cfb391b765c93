"""The native runner beside the slower paths."""

from contextlib import ExitStack

from benchmarks.harness.results import Results
from benchmarks.harness.systems import tokenwire_server
from benchmarks.harness.workload import measure, workload_parser

_PATHS = {
    "native runner": "--runner native --speculation off",
    "torch runner, float32": "--runner torch --dtype float32",
    "generate, 16-bit": "--backend generate",
    # Without bfloat16 instructions torch may be faster in float32, and the baseline should be at its best.
    "generate, float32": "--backend generate --dtype float32",
}


def main() -> None:
    options = workload_parser(__doc__, streams=[1, 8, 32]).parse_args()
    with ExitStack() as stack:
        bursts = {
            name: stack.enter_context(tokenwire_server(options.model, *flags.split())).burst
            for name, flags in _PATHS.items()
        }
        print(measure(bursts, options, Results("tokens/s")).table())


if __name__ == "__main__":
    main()
