"""The one way in which a kernel is started."""

from typing import Any

from tokenwire_server.models import gpu


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """On the device of the first argument."""
    with gpu.selected(arguments[0].device):
        kernel[grid](*arguments, **constants, enable_fp_fusion=True)  # Triton's default is changing
