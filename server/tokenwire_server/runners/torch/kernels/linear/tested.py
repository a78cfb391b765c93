"""Puts weights on the product kernel, after a self-test that also compiles all that a step can launch."""

import logging
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from tokenwire_server.models.weights import Weight, dense
from tokenwire_server.models.weights.mxfp4 import Mxfp4
from tokenwire_server.runners.torch.kernels.linear.fp8 import plain_rounded
from tokenwire_server.runners.torch.kernels.linear.product import Product
from tokenwire_server.runners.torch.kernels.tolerance import check_close, random_tensors

log = logging.getLogger(__name__)

_DISTINCT_ROWS = 7  # repeated to fill a step; it divides no tile, so each comes to lie in many places
_SLICE_ROWS = 1024  # of weights that are dequantized at once
_Plain = TypeVar("_Plain")


class TestedProducts(Generic[_Plain]):
    """Tests one layer of each kind. Layers of one kind run the same compiled kernels."""

    def __init__(
        self, dtype: torch.dtype, batch_invariant: bool, plain: Callable[[Weight, Tensor | None], _Plain]
    ) -> None:
        """Dense weights go to `plain`, which is cuBLAS, unless the model is to be batch-invariant."""
        self._dtype, self._batch_invariant, self._plain = dtype, batch_invariant, plain
        self._kinds: set[Hashable] = set()

    def __call__(self, weight: Weight, bias: Tensor | None) -> Product | _Plain:
        assert not isinstance(weight, Mxfp4)
        if isinstance(weight, Tensor) and not self._batch_invariant:
            return self._plain(weight, bias)
        dtype = weight.dtype if isinstance(weight, Tensor) else self._dtype
        product = Product(weight, bias, dtype)
        parts = [weight] if isinstance(weight, Tensor) else vars(weight).values()
        kind = tuple((p.shape, p.dtype, p.device) if isinstance(p, Tensor) else p for p in (*parts, bias))
        if kind not in self._kinds:
            self._kinds.add(kind)
            _check(product, weight, bias, dtype)
        return product


def _check(product: Product, weight: Any, bias: Tensor | None, dtype: torch.dtype) -> None:
    x = random_tensors(product.device, dtype)(_DISTINCT_ROWS, product.shape[1])
    slices = (weight[at : at + _SLICE_ROWS] for at in range(0, product.shape[0], _SLICE_ROWS))
    inputs = plain_rounded(x, product.rounded_inputs) if product.rounded_inputs else x.float()
    expected = torch.cat([linear(inputs, dense(rows)) for rows in slices], dim=1)
    check_close("product", first := product(x), expected if bias is None else expected + bias)
    for count, tiling in product.tilings.items():
        rows = torch.arange(count, device=x.device) % _DISTINCT_ROWS
        if not torch.equal(result := product(x[rows]), first[rows]):
            check_close("product", result, first[rows].float())
            log.warning("on this card, a product of %s gives a row other bits in %s", product.shape, tiling)
