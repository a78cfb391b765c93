"""How closely a kernel must match plain torch in a self-test, and the random inputs that it gets there."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenwire_server.api.errors import UnsupportedError
from tokenwire_server.models.tolerances import tolerances


def check_close(name: str, actual: Tensor, expected: Tensor) -> None:
    """Raise UnsupportedError unless each row of a kernel's output is near that of `expected`, in float32."""
    errors, sizes = (actual - expected).norm(dim=-1), expected.norm(dim=-1)
    error, allowed = float((errors / sizes.clamp(min=1e-20)).max()), tolerances(actual.dtype).kernel
    if not error <= allowed:  # NaN fails too
        raise UnsupportedError(
            f"the {name} kernels differ from plain torch by {error:.3g}, and {allowed} is allowed"
        )


def random_tensors(device: torch.device, dtype: torch.dtype = torch.float32) -> Callable[..., Tensor]:
    """A seeded `randn`, which gives the same values on any device."""
    generator = torch.Generator().manual_seed(0)
    return lambda *size: torch.randn(*size, generator=generator).to(device, dtype)
