"""PTX that dequantizes a word of eight 4-bit codes into 16-bit floats, two to an instruction.

In both programs, $0 to $7 are the weights, $8 is the word and $9 is its scale. One call takes one word, so
the result does not depend on how Triton deals elements to registers. Ampere can only `fma` on bfloat16.
"""

# The bits of 1 and of the power of two from which a float counts in ones, by PTX's name for the type.
_ONE, _COUNTER = {"bf16": 0x3F80, "f16": 0x3C00}, {"bf16": 0x4300, "f16": 0x6400}
_SIGN = 0x8000
_OPERANDS = "=h," * 8 + "r,h,"
LOOKUP_OPERANDS, UNIFORM_OPERANDS = _OPERANDS + ",".join("r" * 8), _OPERANDS + "h"


def _pair(name: str, bits: int) -> str:
    return f"mov.b32 {name}, {bits << 16 | bits:#x};"


def _program(registers: str, lines: list[str]) -> str:
    start = [
        f".reg .b32 pair, scale, nought, {registers};",
        "mov.b32 scale, {$9, $9};",
        _pair("nought", _SIGN),
    ]
    return "\n".join(["{", *start, *lines, "}"])


def _scale_and_return(kind: str, pair: int) -> list[str]:
    return [f"fma.rn.{kind}x2 pair, pair, scale, nought;", f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, pair;"]


def lookup(kind: str) -> str:
    """For nf4 and fp4: weight i is the value of nibble i, times the scale.

    $10 to $13 hold the low bytes of the 16 values, and $14 to $17 the high bytes. `prmt` looks up four
    nibbles at once, but among eight bytes. So both halves of the table are read, and a code's top bit picks.
    """
    lines = ["and.b32 index, $8, 0x77777777;", "shl.b32 moved, $8, 4;"]
    for half, top_bits in enumerate((0x9D8C, 0xBFAE)):  # a selector from 8 up spreads the sign of its byte
        if half:
            lines.append("shr.u32 index, index, 16;")
        lines.append(f"prmt.b32 is_upper, $8, moved, {top_bits:#x};")
        for plane, first in (("low", 10), ("high", 14)):
            lines += [
                f"prmt.b32 lower, ${first}, ${first + 1}, index;",
                f"prmt.b32 upper, ${first + 2}, ${first + 3}, index;",
                f"lop3.b32 {plane}, is_upper, upper, lower, 0xca;",  # a ? b : c
            ]
        for pair, interleaving in enumerate((0x5140, 0x7362), 2 * half):
            lines += [f"prmt.b32 pair, low, high, {interleaving:#x};", *_scale_and_return(kind, pair)]
    return _program("index, moved, is_upper, lower, upper, low, high", lines)


def uniform(kind: str) -> str:
    """For int4: weights 2i and 2i + 1 are nibbles i and i + 4, less the zero in $10, times the scale.

    Both subtractions are exact. One subtraction of their sum would round a zero's sixteenths away.
    """
    lines = ["mov.b32 zero, {$10, $10};", _pair("counter", _COUNTER[kind]), _pair("less", _ONE[kind] | _SIGN)]
    for pair in range(4):
        lines += [
            f"shr.u32 pair, $8, {4 * pair};",
            "lop3.b32 pair, pair, 0x000f000f, counter, 0xea;",  # a & b | c
            f"fma.rn.{kind}x2 pair, counter, less, pair;",
            f"fma.rn.{kind}x2 pair, zero, less, pair;",
            *_scale_and_return(kind, pair),
        ]
    return _program("zero, counter, less", lines)
