"""Measures tokenwire beside llama.cpp and OpenVINO GenAI, and writes tables, every round and a chart."""

import json
from pathlib import Path

from benchmarks import structured
from benchmarks.features import table as features
from benchmarks.harness.results import Results
from benchmarks.harness.workload import workload_parser
from benchmarks.parts import (
    draft_model,
    families,
    larger_model,
    long_prompt,
    quality,
    sampling,
    speculation,
    start_up,
    throughput,
)
from benchmarks.parts.contest import GGUF_TYPES

_PARTS = {
    "throughput": throughput.report,
    "start-up": start_up.report,
    "long-prompt": long_prompt.report,
    "sampling": sampling.report,
    "speculation": speculation.report,
    "draft-model": draft_model.report,
    "structured": structured.report,
    "quality": quality.report,
    "larger-model": larger_model.report,
    "families": families.report,
}
_NAMES = [*_PARTS, "features"]


def main() -> None:
    parser = workload_parser(__doc__, streams=[1, 8, 32])
    parser.add_argument("--peers", type=Path, required=True, help="the folder that prepare_peers filled")
    parser.add_argument("--larger-model", required=True, help="one that --model can draft for")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--parts", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--bits", type=int, nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--four-bit", choices=("int4", "nf4"), default="int4", help="our 4-bit format")
    parser.add_argument("--long-prompt-tokens", type=int, default=2048)
    features.add_arguments(parser)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for part in filter(_PARTS.__contains__, options.parts):
        findings = list(_PARTS[part](options))
        text = "\n\n".join(item.table() if isinstance(item, Results) else item for item in findings)
        rounds = {item.title: item.rounds for item in findings if isinstance(item, Results)}
        print(f"\n## {part}\n\n{text}", flush=True)
        (options.out / f"{part}.md").write_text(text + "\n")
        (options.out / f"{part}.json").write_text(json.dumps(rounds, indent=1))
    if "features" in options.parts:  # last, since it loads its peers into this process
        print("\n## features\n")
        features.write(options)


if __name__ == "__main__":
    main()
