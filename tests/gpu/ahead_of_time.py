"""Compiles what a step of a large model launches, and prints what each kernel takes of a card.

It runs as a process of its own, without the interpreter.
usage: python -m tests.gpu.ahead_of_time CAPABILITY
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tokenwire_server.engine.batch import Batch, Span
from tokenwire_server.models.adapters.low_rank import LowRank
from tokenwire_server.runners.torch.adapters import PlacedAdapter
from tokenwire_server.runners.torch.attention import Scoring
from tokenwire_server.runners.torch.kernels import launching
from tokenwire_server.runners.torch.kernels.step import KernelStep

# Heads, KV heads, head size, softcap, the widest layer's inputs and outputs, and the type.
SHAPES = {
    "Llama 3.1 8B": (32, 8, 128, None, (14336, 4096), torch.bfloat16),
    "Gemma 2 9B": (16, 8, 256, 50.0, (3584, 14336), torch.bfloat16),
    "SmolLM2 135M": (9, 3, 64, None, (576, 1536), torch.float16),
    "Gemma 2 2B": (8, 4, 256, 50.0, (2304, 2048), torch.float32),
}


def compile_launch(capability, kernel, arguments, constants):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    # As at a real launch.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (value, parameter) in enumerate(zip(arguments, kernel.params, strict=False))
        if torch.is_tensor(value) or (type(value) is int and not (parameter.do_not_specialize or value % 16))
    }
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


def launches_of(heads, kv_heads, head, softcap, layer, dtype):
    launches = []
    launching.launch = lambda kernel, _, *arguments, **constants: launches.append(
        (kernel, arguments, constants)
    )
    adapter = PlacedAdapter({"layer": LowRank(torch.zeros(16, layer[0]), torch.zeros(layer[1], 16))})
    step = KernelStep(Batch.of([Span([0], 0, [0], 1, adapter), Span([0, 0], 0, [1], 1)]), {"layer": 0})
    query, key = (torch.zeros(3, count, head, dtype=dtype) for count in (heads, kv_heads))
    step.attend(query, key, key, (key, key), Scoring(0.1, 4096, softcap))
    step.adapt("layer", False, *(torch.zeros(3, width, dtype=dtype) for width in layer))
    rows = (torch.zeros(2, 3, width, dtype=dtype) for width in layer)
    step.adapt("layer", False, *rows, torch.zeros(2, 3, dtype=torch.long))  # as on a stack of experts
    return launches


if __name__ == "__main__":
    for model, shape in SHAPES.items():
        for launch in launches_of(*shape):
            report = compile_launch(int(sys.argv[1]), *launch)
            print(json.dumps({"model": model, "bits": 8 * shape[-1].itemsize, **report}), flush=True)
