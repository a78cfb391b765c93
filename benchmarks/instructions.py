"""Counts the instructions in the linear kernels' inner loops, for the CPUs that cannot be timed here.

It needs an x86-64 machine with Debian's g++-aarch64-linux-gnu.
"""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.results import markdown
from tokenwire_server.runners.cpu import build

_SOURCE = """
#include "linear/matmul.h"
using namespace tokenwire;
void run(const Matrix& matrix, const Inputs& x, int rows, Rows out) {
  StripProduct<FORMAT::Dot, FORMAT>(matrix, FORMAT(matrix), 0, x, rows, out, false).run();
}
"""
# The multiply-adds of each instruction that multiplies weights, for each 128 bits of its registers.
_PRODUCTS = {"vpmaddubsw": 16, "vpdpbusd": 16, "sdot": 16, "smmla": 32, "smull": 8, "smull2": 8}
_SETS = ("avx2", "avx_vnni", "avx512", "avx512_vnni", "neon", "neon_dotprod", "neon_i8mm")


def _innermost_loops(assembly: str) -> Iterator[list[str]]:
    """Each innermost loop that multiplies weights. A loop within it, which prefetches, counts once."""
    labels: dict[str, int] = {}
    code: list[str] = []
    for line in assembly.replace("{vex}", "").splitlines():
        if re.fullmatch(r"\.L\d+:", line):
            labels[line[:-1]] = len(code)
        elif re.match(r"\t *[a-z]", line):
            code.append(line.strip())
            if (target := line.split()[-1]) in labels and _multiply_adds(code[labels[target] :]):
                yield code[labels[target] :]
                labels.clear()


def _multiply_adds(loop: list[str]) -> int:
    width = 4 if any("%zmm" in line for line in loop) else 2 if any("%ymm" in line for line in loop) else 1
    return width * sum(_PRODUCTS.get(line.split()[0], 0) for line in loop)


def _count(instruction_set: str, weights: str) -> float:
    """Instructions for 1,024 multiply-adds, in the loop of the largest tile."""
    compiler = "aarch64-linux-gnu-g++" if instruction_set.startswith("neon") else "g++"
    flags = [*build.COMMON_FLAGS, *build.INSTRUCTION_SETS[instruction_set], f"-DFORMAT={weights}Format"]
    command = [compiler, *flags, f"-I{Path(build.__file__).with_name('csrc')}", "-S", "-xc++", "-", "-o-"]
    loops = list(_innermost_loops(subprocess.check_output(command, input=_SOURCE, text=True)))
    largest = max(loops, key=lambda loop: (_multiply_adds(loop), -len(loop)))
    return 1024 * len(largest) / _multiply_adds(largest)


if __name__ == "__main__":
    rows = [[name, *(f"{_count(name, weights):.0f}" for weights in ("Int8", "Int4"))] for name in _SETS]
    print(markdown([["instructions for 1,024 multiply-adds", "int8", "int4"], *rows]))
