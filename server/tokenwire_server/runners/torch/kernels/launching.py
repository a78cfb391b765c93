"""The single entry point for kernel launches."""

from typing import Any

from tokenwire_server.models import gpu

# A value for `maxnreg`. Without that option, ptxas may spill a few bytes to fit more programs on an SM.
ALL_REGISTERS = 255


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launch a kernel on the device of its first argument."""
    with gpu.selected(arguments[0].device):
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)  # Triton's default is changing
