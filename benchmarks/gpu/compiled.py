"""Compiles a kernel's launch for a card that need not be there, and reads the machine code.

Triton's interpreter must be off.
"""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tokenwire_server.runners.torch.kernels import launching

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+ )?([A-Z0-9_]+)([^;]*);")
_TENSOR_CORE_OPCODES = {"HMMA", "HGMMA", "QMMA", "QGMMA"}  # the last two are FP8's


@dataclass(frozen=True)
class Compiled:
    kernel: str
    target: str
    constants: dict[str, Any]
    shared_bytes: int
    registers: int
    spilled_bytes: int
    tensor_cores: bool
    main_loop: dict[str, int]  # the instructions of the innermost loop that uses tensor cores, by opcode
    instructions_a_weight: float | None  # in the main loop of the product kernel


def compile_launches(work: Callable[[], Any], capability: int) -> list[Compiled]:
    """What `work` would launch. Nothing is run."""
    with mock.patch.object(launching, "launch") as launch:
        work()
    return [_compile(capability, call.args[0], call.args[2:], call.kwargs) for call in launch.call_args_list]


def _compile(capability: int, kernel: Any, arguments: tuple[Any, ...], given: Any) -> Compiled:
    constants = dict(given)
    options = {
        name: constants.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in constants
    }
    signature = dict(zip(kernel.arg_names, map(mangle_type, arguments), strict=False))
    # As at a real launch, None and 1 are constants, and pointers and multiples of 16 are aligned.
    aligned = {}
    for index, (value, parameter) in enumerate(zip(arguments, kernel.params, strict=False)):
        is_special = type(value) is int and not parameter.do_not_specialize
        if value is None or (is_special and value == 1):
            constants[parameter.name] = value
        elif torch.is_tensor(value) or (is_special and not value % 16):
            aligned[index,] = [["tt.divisibility", 16]]
    signature = {name: "i32" if kind == "constexpr" else kind for name, kind in signature.items()}
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options | {"enable_fp_fusion": True})
    ptx = compiled.asm["ptx"]
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        command += ["--dump-sass"] if "mma" in ptx else []
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    loop = _main_loop(listing)
    weights = constants.get("OUTPUT_TILE", 0) * constants.get("INPUT_TILE", 0)
    return Compiled(
        kernel.__name__,
        re.findall(r"\.target sm_(\d+)", ptx)[0],
        constants,
        compiled.metadata.shared,
        registers=int(re.findall(r"REG:(\d+)", listing)[0]),
        spilled_bytes=int(re.findall(r"STACK:(\d+)", listing)[0]),
        tensor_cores="mma" in ptx,
        main_loop=loop,
        instructions_a_weight=sum(loop.values()) * 32 * options["num_warps"] / weights if weights else None,
    )


def _main_loop(listing: str) -> dict[str, int]:
    code = [(int(address, 16), opcode, rest) for address, opcode, rest in _INSTRUCTION.findall(listing)]
    branches = [(int(rest.rpartition("0x")[2], 16), end) for end, opcode, rest in code if opcode == "BRA"]
    loops = [Counter(opcode for at, opcode, _ in code if start <= at <= end) for start, end in branches]
    multiplying = [loop for loop in loops if loop.keys() & _TENSOR_CORE_OPCODES]
    return dict(min(multiplying, key=Counter.total, default=Counter()).most_common())
