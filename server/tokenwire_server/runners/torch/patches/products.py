"""The self-test of the product kernel, which also compiles all that a step can launch of it."""

import logging
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from tokenwire_server.runners.torch.kernels.linear.four_bit import FourBit
from tokenwire_server.runners.torch.kernels.linear.product import Product
from tokenwire_server.runners.torch.kernels.tolerance import check_close, random_tensors

log = logging.getLogger(__name__)

_DISTINCT_ROWS = 7  # repeated to fill a step; it divides no tile, so each comes to lie in many places

Reference = Callable[[Tensor], Tensor]


def linear_on(weight: Tensor, bias: Tensor | None) -> Reference:
    """Plain torch's product, in float32 on the CPU."""
    product = partial(linear, weight=weight, bias=None if bias is None else bias.cpu().float())
    return lambda x: product(x.cpu().float())


class ProductTests:
    """Tests one layer of each kind. Layers of one kind run the same compiled kernels."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self._name, self._dtype = name, dtype
        self._kinds: set[Hashable] = set()

    def is_new(self, weight: FourBit | Tensor, bias: Tensor | None) -> bool:
        """True once for each kind."""
        parts = (weight.scales, weight.zeros, weight.order) if isinstance(weight, FourBit) else (weight,)
        kind = weight.shape, *(None if p is None else (p.shape, p.dtype, p.device) for p in (*parts, bias))
        is_new = kind not in self._kinds
        self._kinds.add(kind)
        return is_new

    def check(self, product: Product, reference: Reference) -> None:
        weight = product.weight
        dtype = self._dtype if isinstance(weight, FourBit) else weight.dtype
        x = random_tensors(product.device, dtype)(_DISTINCT_ROWS, weight.shape[1])
        first = product(x)
        check_close(self._name, first.cpu(), reference(x).cpu().float())
        for count, tiling in product.tilings.items():
            rows = torch.arange(count, device=x.device) % _DISTINCT_ROWS
            if not torch.equal(result := product(x[rows]), first[rows]):
                check_close(self._name, result, first[rows].float())
                log.warning(
                    "on this card, a product of %s gives a row other bits in %s", weight.shape, tiling
                )
