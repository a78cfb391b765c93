"""The native runner beside its peers and beside the slower paths."""

import json
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

from benchmarks.systems import Burst, llama_cpp, openvino, tokenwire_server
from benchmarks.workload import measure, table, workload_parser

_OURS = "native runner"


def _systems(model: str, peers: Path) -> dict[str, AbstractContextManager[Burst]]:
    converted = peers / Path(model).name
    return {
        _OURS: tokenwire_server(model, "--runner", "native"),
        "llama.cpp BF16": llama_cpp(peers, converted / "bf16.gguf"),
        "llama.cpp F16": llama_cpp(peers, converted / "f16.gguf"),
        "OpenVINO GenAI": openvino(peers, converted / "openvino-16"),
        "torch runner, float32": tokenwire_server(model, "--runner", "torch", "--dtype", "float32"),
        "generate, 16-bit": tokenwire_server(model, "--backend", "generate"),
        # Without bfloat16 instructions torch is faster in float32, and the baseline should be at its best.
        "generate, float32": tokenwire_server(model, "--backend", "generate", "--dtype", "float32"),
    }


def main() -> None:
    parser = workload_parser(__doc__, streams=[1, 8, 32])
    parser.add_argument("--peers", type=Path, required=True, help="the folder that prepare_peers filled")
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORD", help="leave out systems so named")
    parser.add_argument("--json", type=Path, help="also write every round's rate to this file")
    options = parser.parse_args()
    with ExitStack() as stack:
        bursts = {
            name: stack.enter_context(system)
            for name, system in _systems(options.model, options.peers).items()
            if name == _OURS or not any(word in name for word in options.skip)
        }
        rates = measure(bursts, options)
    print(table(rates))
    if options.json:
        options.json.write_text(json.dumps(rates, indent=1))


if __name__ == "__main__":
    main()
