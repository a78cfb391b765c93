"""Runs the few PTX instructions of our inline assembly on numpy arrays, as the PTX ISA describes them."""

import re
from functools import cache
from itertools import count

import numpy as np
import torch

_WIDTHS = {"h": np.uint16, "r": np.uint32}
_lanes = count()  # so that code which reads its lane gets each in turn


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _permute(a, b, selectors):
    """Each of four selectors picks one of eight bytes. With its top bit set, it spreads that byte's sign."""
    eight, result = a.astype(np.uint64) | b.astype(np.uint64) << 32, 0
    for place in range(4):
        selector = selectors >> 4 * place & 15
        byte = (eight >> 8 * (selector & 7) & 255).astype(np.uint32)
        result |= np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _logic(a, b, c, table):
    """Bit i of the table is the result where the bits of a, b and c spell i."""
    terms = [
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1
    ]
    return np.bitwise_or.reduce(terms)


def _fma(dtype):
    def on_pairs(*registers):
        pairs = (torch.from_numpy(np.array(each)).view(dtype) for each in np.broadcast_arrays(*registers))
        a, b, c = (pair.double() for pair in pairs)
        return (a * b + c).to(dtype).view(torch.uint32).numpy()

    return on_pairs


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "mov.u32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "prmt.b32": _permute,
    "lop3.b32": _logic,
    "fma.rn.f16x2": _fma(torch.float16),
    "fma.rn.bf16x2": _fma(torch.bfloat16),
}


@cache
def _parsed(text):
    statements = re.findall(r"(?m)^([a-z]\S+) (.*);$", text)
    assert len(statements) == text.count(";") - text.count(".reg"), text
    return [(_INSTRUCTIONS[name], *re.findall(r"\{.*?\}|[^, ]+", operands)) for name, operands in statements]


def run(text, constraints, inputs):
    """The outputs, as unsigned integers. The inputs are such too, and as wide as their constraints say."""
    kinds = constraints.split(",")
    outputs = [kind[1] for kind in kinds if kind.startswith("=")]
    assert [part.dtype for part in inputs] == [_WIDTHS[kind] for kind in kinds[len(outputs) :]]
    registers = {f"${number}": part.astype(np.uint32) for number, part in enumerate(inputs, len(outputs))}

    def read(name):
        if name.startswith("{"):
            low, high = map(read, name[1:-1].split(", "))
            return low | high << 16
        if name == "%laneid":
            return np.array([next(_lanes) % 32], np.uint32)
        return np.uint32(int(name, 0)) if name[0].isdigit() else registers[name]

    for instruction, target, *sources in _parsed(text):
        result = instruction(*map(read, sources))
        if target.startswith("{"):
            registers.update(zip(target[1:-1].split(", "), (result & 0xFFFF, result >> 16), strict=True))
        else:
            registers[target] = result
    return [registers[f"${number}"].astype(_WIDTHS[kind]) for number, kind in enumerate(outputs)]
