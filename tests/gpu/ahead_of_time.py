"""Compiles what the steps of large models launch, and prints what each kernel takes of a card.

It runs as a process of its own, without the interpreter.
usage: python -m tests.gpu.ahead_of_time CAPABILITY [PART OF A CASE'S NAME]
"""

import json
import sys
from dataclasses import asdict
from functools import partial
from unittest import mock

from benchmarks.gpu.compiled import compile_launches
from tests.gpu.launches import LAUNCHERS, VOCABULARIES, draw
from tokenwire_server.models import gpu


def print_reports(capability, wanted):
    cases = {case: (partial(work, dtype), 8 * dtype.itemsize) for case, (work, dtype) in LAUNCHERS.items()}
    cases["sampling"] = partial(draw, *VOCABULARIES[capability]), 32
    with mock.patch.multiple(gpu, is_hopper=lambda _: capability == 90, has_fp8=lambda _: capability >= 89):
        for case, (work, bits) in cases.items():
            for report in compile_launches(work, capability) if wanted in case else ():
                print(json.dumps({"case": case, "bits": bits, **asdict(report)}), flush=True)


if __name__ == "__main__":
    print_reports(int(sys.argv[1]), "".join(sys.argv[2:]))
