"""Compiles what the steps of large models launch, and prints what each kernel takes of a card.

It runs as a process of its own, without the interpreter.
usage: python -m tests.gpu.ahead_of_time CAPABILITY [PART OF A CASE'S NAME]
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tests.gpu.launches import LAUNCHERS
from tokenwire_server.runners.torch.kernels import launching


def compile_launch(capability, kernel, arguments, constants):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    # As at a real launch.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (value, parameter) in enumerate(zip(arguments, kernel.params, strict=False))
        if torch.is_tensor(value) or (type(value) is int and not (parameter.do_not_specialize or value % 16))
    }
    constants |= {name: None for name, value in zip(signature, arguments, strict=True) if value is None}
    signature = {name: "i32" if kind == "constexpr" else kind for name, kind in signature.items()}
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options | {"enable_fp_fusion": True})
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = subprocess.check_output(command, text=True)
    return {
        "kernel": kernel.__name__,
        "target": re.search(r"\.target sm_(\d+)", compiled.asm["ptx"])[1],
        "shared_bytes": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in compiled.asm["ptx"],
    }


def launches_of(launcher):
    launches = []
    launching.launch = lambda kernel, _, *arguments, **constants: launches.append(
        (kernel, arguments, constants)
    )
    launcher()
    return launches


if __name__ == "__main__":
    for case, (launcher, dtype) in LAUNCHERS.items():
        for launch in launches_of(partial(launcher, dtype)) if "".join(sys.argv[2:]) in case else ():
            report = compile_launch(int(sys.argv[1]), *launch)
            print(json.dumps({"case": case, "bits": 8 * dtype.itemsize, **report}), flush=True)
