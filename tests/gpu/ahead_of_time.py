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
from tests.gpu.launches import LAUNCHERS
from tokenwire_server.models import gpu

if __name__ == "__main__":
    capability = int(sys.argv[1])
    with mock.patch.object(gpu, "is_hopper", return_value=capability == 90):
        for case, (launcher, dtype) in LAUNCHERS.items():
            if "".join(sys.argv[2:]) in case:
                for report in compile_launches(partial(launcher, dtype), capability):
                    print(
                        json.dumps({"case": case, "bits": 8 * dtype.itemsize, **asdict(report)}), flush=True
                    )
